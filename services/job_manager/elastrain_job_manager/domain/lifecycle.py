"""A job's state machine, with `stopping`, `pausing` and `exits`. They change a record, and do no I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence

from elastrain.base import job_spec
from elastrain.base.errors import ConflictError, InvalidInputError
from elastrain.base.units import count_of, format_duration, format_range, format_size, is_sweep
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.scheduling_service_pb2 import Placement, Regrant
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import (
    DATA_RANK,
    ENDED,
    JobRecord,
    State,
    StopCause,
    WorkerRecord,
    WorkerState,
    staying,
)
from elastrain_job_manager.domain.stopping import interrupt, place, stop, warn


def usable_range(job: JobRecord) -> tuple[int, int]:
    """The fewest and the most workers that the job should be given now."""
    if job.state not in (State.QUEUED, State.RUNNING) or job.next_state not in (None, State.QUEUED):
        return 0, 0
    if job.frozen_as:
        size = len(job.frozen_workers) * (not job.next_state and not job.awaited)
        return size, size
    if not job.workers and any(each["is_coming"] for each in job.awaited):
        return 0, 0
    if job.is_outside_fit:
        return 1, 1
    if not job_spec.is_live(job.spec) and staying(job.workers) and not can_be_suspended(job):
        return len(job.workers), len(job.workers)
    low, high = job.spec.min_workers, job.spec.max_workers
    if job_spec.is_live(job.spec) and not (job.reached_fit or job.resumable):  # it may never call fit
        high = low
    limit = job.worker_limit or high
    return min(low, limit), min(high, limit)


def data_worker_range(job: JobRecord) -> tuple[int, int]:
    """The fewest data workers that the job should have now, and how many would help."""
    is_in_fit = job.reached_fit and not job.is_outside_fit
    if job.next_state or not is_in_fit or not (job.input or {}).get("can_use_data_workers"):
        return 0, 0
    assert job.input is not None
    high = job.spec.max_data_workers
    if job.no_data_workers_reason:
        high = len(staying(job.data_workers))
    low = min(job.spec.min_data_workers, high)
    return low, min(max(job.input["wanted_data_workers"], low), high)


def can_be_suspended(job: JobRecord) -> bool:
    """Without losing work. What follows a fit may be hours of something else."""
    if job.spec.interactive:
        return False
    if job.resumable:
        return not (job.fit_returned or job.inexact_resume_reason)
    # A live job's files in the checkpoint folder may be a script's results, which it never reads again.
    return job.spec.resumable or (not job_spec.is_live(job.spec) and runs.can_resume(job))


# What users ask for


def cancel(job: JobRecord, by: str, now: float) -> None:
    if State.CANCELLED not in (job.state, job.next_state):
        _require_not_ended(job, "cancelled")
        stop(job, State.CANCELLED, f"Cancelled by {by}.", now)


def stop_early(job: JobRecord, now: float) -> None:
    if job.state not in ENDED and job.next_state not in ENDED:
        reason = "Its search stopped it early, since other trials did better."
        stop(job, State.CANCELLED, reason, now, StopCause.STOPPED_EARLY)


def retag(job: JobRecord, add: Collection[str], remove: Collection[str]) -> None:
    tags = sorted({*job.spec.tags, *add} - set(remove))
    if problem := job_spec.problem_with_tags(tags):
        raise InvalidInputError(f"tags: {problem}")
    job.spec.tags[:] = tags


def resize(job: JobRecord, low: int, high: int) -> None:
    require_not_ending(job, "resized")
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    spec.min_workers, spec.max_workers = low, high
    try:
        spec = job_spec.complete(spec)
    except job_spec.SpecError as error:
        raise error.at() from None
    is_restarted = not job_spec.is_live(job.spec) and not low <= len(job.workers) <= spec.max_workers
    if is_restarted and (runs.stop_loses_work(job) or job.frozen_as):
        raise ConflictError(
            f"Job {job.id} was not resized, since starting it again would lose its work: it has saved "
            "nothing in $ELASTRAIN_CHECKPOINT_DIR, and is not marked resumable."
        )
    job.spec = spec
    job.worker_limit, job.worker_limit_reason, job.sized_at = None, "", None
    job.announce(Event.TYPE_JOB_CHANGED, f"Its size is set to {format_range(low, job.spec.max_workers)}.")


def prioritize(job: JobRecord, priority: "JobSpec.Priority.ValueType", by: str) -> None:
    require_not_ending(job, "given a priority")
    job.spec.priority = priority
    job.announce(
        Event.TYPE_JOB_CHANGED, f"{by} set its priority to {job_spec.describe(job.spec)['priority']}."
    )


def silent_nodes(job: JobRecord) -> list[str]:
    return sorted({each["node"] for each in job.awaited if not (each["is_coming"] or each["unsent"])})


def surviving_copies(job: JobRecord) -> str:
    if nodes := ", ".join(silent_nodes(job)):
        return f"A copy may still run on {nodes}, which does not answer. It is killed when the node returns."
    return ""


def _require_not_ended(job: JobRecord, verb: str) -> None:
    if job.state in ENDED:
        refusal = f"Job {job.id} cannot be {verb}: it has already ended, as {job.state}."
        raise ConflictError(f"{refusal} {surviving_copies(job)}".strip())


def require_not_ending(job: JobRecord, verb: str) -> None:
    _require_not_ended(job, verb)
    if job.next_state in ENDED:
        raise ConflictError(f"Job {job.id} cannot be {verb}: it is ending, as {job.next_state}.")


# What the expander proposes


def add_workers(
    job: JobRecord,
    placements: Sequence[Placement],
    traceparent: str,
    now: float,
    share_of: Callable[[Placement], float] = lambda placement: 1.0,
) -> None:
    live = job_spec.is_live(job.spec)
    if not job.workers:
        runs.begin_generation(job, 1 if live else len(placements))
    for placement in placements:
        rank = min(len(job.workers), 1) if live else len(job.workers)
        state = WorkerState.RESERVED if live and rank and not job.reached_fit else WorkerState.STARTING
        devices = list(placement.device_ids)
        worker = WorkerRecord(placement.node, devices, placement.grant_bytes, rank, state, now, traceparent)
        worker.cap_bytes, worker.shared, worker.share = (
            placement.cap_bytes,
            placement.shared,
            share_of(placement),
        )
        worker.run, worker.generation = job.run, job.generation
        job.workers.append(worker)
        job.announce(Event.TYPE_WORKER_ASSIGNED, f"It gets {place(worker)}.")
    job.held_since, job.sized_at = job.held_since or now, now
    job.expected_start, job.unknown_start = None, ""


def add_data_worker(job: JobRecord, node: str, traceparent: str, now: float) -> None:
    worker = WorkerRecord(node, [], 0, DATA_RANK, WorkerState.STARTING, now, traceparent)
    worker.run, worker.generation = job.run, job.generation
    job.data_workers.append(worker)
    job.announce(Event.TYPE_WORKER_ASSIGNED, f"It gets {place(job.data_workers[-1])}.")


def regrant(job: JobRecord, worker: WorkerRecord, smaller: Regrant, share: float, now: float) -> None:
    """TensorFlow can neither lower a cap nor give memory back, so the process is replaced."""
    grant = {
        "grant_bytes": smaller.grant_bytes,
        "cap_bytes": smaller.cap_bytes,
        "shared": True,
        "share": share,
    }
    job.announce(
        Event.TYPE_GRANT_CHANGED,
        f"Its grant on {', '.join(worker.device_ids)} goes from {format_size(worker.grant_bytes)} to "
        f"{format_size(smaller.grant_bytes)}, to make room for another job.",
    )
    if worker.state == WorkerState.RESERVED:
        vars(worker).update(grant)
    else:
        worker.successor = grant
        warn(job, worker, now)


def stop_workers(job: JobRecord, worker_ids: Collection[int], reason: str, now: float) -> None:
    chosen = [worker for worker in job.workers if worker.id in worker_ids]
    if not job_spec.is_live(job.spec):
        job.restart = job.restart or {"from_workers": len(job.workers), "since": now}
    elif not any(worker.is_chief for worker in chosen):
        for worker in chosen:
            worker.successor = None
            warn(job, worker, now)
        return
    interrupt(job, reason, now)


# What nodes report


def worker_started(job: JobRecord, worker: WorkerRecord, pid: int, now: float) -> None:
    worker.pid, job.has_run = pid, True
    if worker.state != WorkerState.STARTING:
        return
    is_newcomer = job_spec.is_live(job.spec) and not worker.is_chief
    worker.state = WorkerState.WARMING_UP if is_newcomer else WorkerState.RUNNING
    all_started = job_spec.is_live(job.spec) or all(each.pid for each in job.workers)
    if job.state == State.QUEUED and all_started:
        job.state = State.RUNNING
        job.started_at = job.started_at or now
        job.announce(Event.TYPE_JOB_CHANGED, "It is running.")
        if job.restart and job.restart["from_workers"] != len(job.workers):
            record_resize(job, job.restart["from_workers"], len(job.workers), 0, now - job.restart["since"])
        job.restart = None


def files_stored(job: JobRecord, worker: WorkerRecord, digest: str, has_saved: bool) -> None:
    """`has_saved` tells whether they hold something to resume from."""
    worker.files_digest = digest or worker.files_digest
    if has_saved and not job.resumable:
        if not runs.can_resume(job):
            job.announce(Event.TYPE_JOB_CHANGED, "It has saved files that it can resume from.")
        job.carried_digest = job.carried_digest or digest


def record_resize(
    job: JobRecord, from_workers: int, to_workers: int, step: int, pause_seconds: float
) -> None:
    job.resizes.append(
        {"from_workers": from_workers, "to_workers": to_workers, "step": step, "pause": pause_seconds}
    )
    job.announce(
        Event.TYPE_JOB_RESIZED,
        f"It went from {from_workers} to {count_of(to_workers, 'worker')}, "
        f"with a pause of {format_duration(pause_seconds)}.",
    )


def stop_growing(job: JobRecord, limit: int, reason: str) -> None:
    if job.worker_limit is None or limit < job.worker_limit:
        job.worker_limit, job.worker_limit_reason = max(limit, 1), reason
        job.announce(Event.TYPE_JOB_CHANGED, "It cannot use more workers.")


def stop_adding_data_workers(job: JobRecord, reason: str) -> None:
    if not job.no_data_workers_reason:
        job.no_data_workers_reason = reason
        job.announce(Event.TYPE_JOB_CHANGED, "It cannot use more data workers.")


# What time and other jobs bring about


def is_past_time_limit(job: JobRecord, uncounted_seconds: float = 0.0) -> bool:
    limit = job.spec.time_limit.ToMilliseconds() / 1000
    return bool(staying(job.workers)) and 0 < limit < job.counted_seconds + uncounted_seconds


def enforce_time_limit(job: JobRecord, now: float) -> None:
    if is_past_time_limit(job):
        job.exit_code, limit = None, format_duration(job.spec.time_limit.ToMilliseconds() / 1000)
        stop(job, State.FAILED, f"It ran past its time limit of {limit}.", now, StopCause.OUT_OF_TIME)


def keep_only_chief(job: JobRecord, now: float) -> None:
    """Outside an elastic fit, a live job is one process."""
    if not job.is_outside_fit:
        job.is_outside_fit = True
        for worker in [worker for worker in job.everyone if not worker.is_chief]:
            worker.successor = None
            warn(job, worker, now)
        if job.spec.max_workers > 1:
            job.announce(Event.TYPE_JOB_CHANGED, "It is not inside an elastic fit, so it keeps one worker.")


def awaited_jobs(job: JobRecord, states: Mapping[str, str]) -> list[str]:
    return [job_id for job_id in job.spec.after if states[job_id] != State.SUCCEEDED]


def has_news_of_earlier_jobs(job: JobRecord, states: Mapping[str, str]) -> bool:
    awaited = awaited_jobs(job, states)
    return bool(awaited) and (
        job.reason != _waiting_for(awaited) or any(states[each] in ENDED for each in awaited)
    )


def _waiting_for(job_ids: Sequence[str]) -> str:
    sweeps, jobs = list(filter(is_sweep, job_ids)), [each for each in job_ids if not is_sweep(each)]
    waits = [f"job {', '.join(jobs)} to succeed"] * bool(jobs) + [f"{', '.join(sweeps)} to end"] * bool(
        sweeps
    )
    return f"Waits for {', and for '.join(waits)}."


def called(job_or_sweep_id: str) -> str:
    return job_or_sweep_id if is_sweep(job_or_sweep_id) else f"job {job_or_sweep_id}"


def follow_earlier_jobs(job: JobRecord, states: Mapping[str, str], now: float) -> None:
    awaited = awaited_jobs(job, states)
    if job.state != State.QUEUED or not awaited:
        return
    job.reason = _waiting_for(awaited)
    for job_id in awaited:
        if states[job_id] in ENDED:
            stop(
                job, State.FAILED, f"It was to follow {called(job_id)}, which ended as {states[job_id]}.", now
            )
            return
