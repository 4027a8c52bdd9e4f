"""A job's state machine. These functions change a record in memory, and do no I/O.

A job changes state only when its workers are gone, because until then it holds their devices. So every stop
has two halves: `_stop` warns the workers and sets `next_state`, and `_settle` moves there after the last one.
"""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from elastrain import job_spec
from elastrain.errors import ConflictError
from elastrain.units import count_of, format_duration, format_range
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain.v1.scheduling_service_pb2 import Placement
from elastrain_job_manager.records import ENDED, JobRecord, State, WorkerRecord, WorkerState

MAX_KILLS = 10  # without a bound, a job that the kernel's OOM killer keeps choosing would restart for ever

_KILL_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


def usable_range(job: JobRecord) -> tuple[int, int]:
    """The fewest and the most workers that the job should be given now."""
    if job.state not in (State.QUEUED, State.RUNNING) or job.next_state not in (None, State.QUEUED):
        return 0, 0
    low, high = job.spec.min_workers, job.spec.max_workers
    if job_spec.is_live(job.spec) and not (job.reached_fit or job.resumable):  # it may never call fit
        high = low
    limit = job.worker_limit or high
    return min(low, limit), min(high, limit)


def can_resume(job: JobRecord) -> bool:
    return job.resumable or not job_spec.is_live(job.spec)


def can_be_suspended(job: JobRecord) -> bool:
    """Without losing work. What follows a fit may be hours of something else."""
    return can_resume(job) and not job.fit_returned


# What users ask for


def cancel(job: JobRecord, by: str, now: float) -> None:
    if State.CANCELLED not in (job.state, job.next_state):
        _require_not_ended(job, "cancelled")
        _stop(job, State.CANCELLED, f"Cancelled by {by}.", now)


def pause(job: JobRecord, by: str, now: float) -> None:
    if State.PAUSED not in (job.state, job.next_state):
        _require_not_ending(job, "paused")
        from_top = job.started_at is not None and not can_resume(job)
        note = " It was not inside an elastic fit, so it will start again from the top." if from_top else ""
        _stop(job, State.PAUSED, f"Paused by {by}.{note}", now)


def resume(job: JobRecord, by: str, now: float) -> None:
    _require_not_ending(job, "resumed")
    if State.PAUSED in (job.state, job.next_state):
        _stop(job, State.QUEUED, f"Resumed by {by}.", now)


def resize(job: JobRecord, low: int, high: int) -> None:
    _require_not_ending(job, "resized")
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    spec.min_workers, spec.max_workers = low, high
    try:
        job.spec = job_spec.complete(spec)
    except job_spec.SpecError as error:
        raise error.at() from None
    job.worker_limit, job.worker_limit_reason, job.sized_at = None, "", None
    job.announce(Event.TYPE_JOB_CHANGED, f"Its size is set to {format_range(low, job.spec.max_workers)}.")


def prioritize(job: JobRecord, priority: "JobSpec.Priority.ValueType", by: str) -> None:
    _require_not_ending(job, "given a priority")
    job.spec.priority = priority
    job.announce(
        Event.TYPE_JOB_CHANGED, f"{by} set its priority to {job_spec.describe(job.spec)['priority']}."
    )


def _require_not_ended(job: JobRecord, verb: str) -> None:
    if job.state in ENDED:
        raise ConflictError(f"Job {job.id} cannot be {verb}: it has already ended, as {job.state}.")


def _require_not_ending(job: JobRecord, verb: str) -> None:
    _require_not_ended(job, verb)
    if job.next_state in ENDED:
        raise ConflictError(f"Job {job.id} cannot be {verb}: it is ending, as {job.next_state}.")


# What the expander proposes


def add_workers(job: JobRecord, placements: Sequence[Placement], traceparent: str, now: float) -> None:
    live = job_spec.is_live(job.spec)
    for placement in placements:
        rank = min(len(job.workers), 1) if live else len(job.workers)
        state = WorkerState.RESERVED if live and rank and not job.reached_fit else WorkerState.STARTING
        devices = list(placement.device_ids)
        job.workers.append(
            WorkerRecord(placement.node, devices, placement.grant_bytes, rank, state, now, traceparent)
        )
        job.announce(Event.TYPE_WORKER_ASSIGNED, f"It gets {_place(job.workers[-1])}.")
    job.held_since, job.sized_at = job.held_since or now, now


def stop_workers(job: JobRecord, worker_ids: Collection[int], reason: str, now: float) -> None:
    chosen = [worker for worker in job.workers if worker.id in worker_ids]
    if not job_spec.is_live(job.spec):
        job.restart = job.restart or {"from_workers": len(job.workers), "since": now}
    elif not any(worker.is_chief for worker in chosen):
        for worker in chosen:
            warn(job, worker, now)
        return
    _stop(job, State.QUEUED, reason, now)


# What nodes report


def worker_started(job: JobRecord, worker: WorkerRecord, pid: int, now: float) -> None:
    worker.pid = pid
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


def worker_ended(job: JobRecord, worker: WorkerRecord, end: WorkerExit, output: str, now: float) -> None:
    """`output` is the end of the worker's log."""
    was_warned = worker.state == WorkerState.STOPPING
    was_member = worker.state == WorkerState.RUNNING
    code = 128 - end.code if end.code < 0 else end.code
    finished = code == 0 and not (end.stopped or end.lost or end.node_error)
    live = job_spec.is_live(job.spec)
    _remove(job, worker, now)
    if worker.is_chief and end.files_digest:
        worker.files_digest = end.files_digest
        # A resumable job gets its files from its checkpoint, at the point in the script where they belong.
        job.carried_digest = "" if live and job.resumable else end.files_digest

    if job.next_state in (State.FAILED, State.CANCELLED):
        pass
    elif live and worker.is_chief and finished:  # even if warned: it ended before the signal came
        job.exit_code = 0
        _stop(job, State.SUCCEEDED, "It finished.", now)
    elif was_warned:
        pass
    elif live and not worker.is_chief:
        _newcomer_ended(job, end, code, was_member, output)
    elif finished:
        job.exit_code, job.next_state = 0, State.SUCCEEDED
        job.reason = f"It waits for worker {job.workers[0].rank} to end." if job.workers else "It finished."
    elif end.lost or end.stopped:
        _stop(job, State.QUEUED, f"It lost its worker on {worker.node}, and will start again.", now)
    elif end.node_error:
        _fail(job, code or 1, end.node_error, "", now)
    elif code in _KILL_CODES and can_resume(job) and job.kills < MAX_KILLS:
        job.kills += 1
        if live:
            _replace_chief(job, worker, now)
        else:
            _stop(job, State.QUEUED, f"Worker {worker.rank} was killed, so all start again.", now)
    else:
        subject = "It" if live or job.spec.max_workers == 1 else f"Worker {worker.rank}"
        _fail(job, code, f"{subject} {_describe_exit(code)}.", output, now)
    _settle(job, now)


def _newcomer_ended(job: JobRecord, end: WorkerExit, code: int, was_member: bool, output: str) -> None:
    """The chief trains on. Another newcomer is tried unless it would only fail the same way."""
    if end.lost or end.stopped or (code == 0 and was_member):  # behind a pipe, a kill ends in 0
        return
    if code in _KILL_CODES and not end.node_error:
        job.kills += not was_member
        if job.kills <= MAX_KILLS:
            return
    job.error_output = output
    cause = end.node_error or f"It {_describe_exit(code)}."
    stop_growing(job, len(job.workers), f"It stopped growing because an added worker failed. {cause}")


def stop_growing(job: JobRecord, limit: int, reason: str) -> None:
    if job.worker_limit is None or limit < job.worker_limit:
        job.worker_limit, job.worker_limit_reason = max(limit, 1), reason
        job.announce(Event.TYPE_JOB_CHANGED, "It cannot use more workers.")


def _replace_chief(job: JobRecord, killed: WorkerRecord, now: float) -> None:
    """On the same devices, so that the other workers can stay and rejoin."""
    job.workers.insert(0, replace(killed, id=0, pid=0, state=WorkerState.STARTING, created_at=now))
    job.workers[0].ended_at, job.workers[0].files_digest = None, ""
    for worker in job.workers:
        if worker.state == WorkerState.RUNNING:
            worker.state = WorkerState.WARMING_UP
    job.announce(Event.TYPE_JOB_CHANGED, "Its chief was killed. A new one starts from the last checkpoint.")


def _fail(job: JobRecord, code: int, reason: str, output: str, now: float) -> None:
    job.failures += 1
    if job.failures <= job.spec.retries:
        _stop(job, State.QUEUED, f"{reason} Retry {job.failures} of {job.spec.retries} follows.", now)
    else:
        job.exit_code, job.error_output = code, output
        _stop(job, State.FAILED, reason, now)


def _describe_exit(code: int) -> str:
    if code - 128 not in range(1, 32):
        return f"exited with code {code}"
    hint = ", as when a machine runs out of memory" if code - 128 == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(code - 128).name}{hint}"


# What time and other jobs bring about


def enforce_time_limit(job: JobRecord, now: float) -> None:
    limit = job.spec.time_limit.ToMilliseconds() / 1000
    held = job.held_seconds + (now - job.held_since if job.held_since else 0)
    if limit and held > limit and any(worker.state != WorkerState.STOPPING for worker in job.workers):
        job.exit_code = None
        _stop(job, State.FAILED, f"It ran past its time limit of {format_duration(limit)}.", now)


def awaited_jobs(job: JobRecord, states: Mapping[str, str]) -> list[str]:
    return [job_id for job_id in job.spec.after if states[job_id] != State.SUCCEEDED]


def follow_earlier_jobs(job: JobRecord, states: Mapping[str, str], now: float) -> None:
    awaited = awaited_jobs(job, states)
    if job.state != State.QUEUED or not awaited:
        return
    job.reason = f"Waits for job {', '.join(awaited)} to succeed."
    for job_id in awaited:
        if states[job_id] in ENDED:
            _stop(job, State.FAILED, f"It was to follow job {job_id}, which ended as {states[job_id]}.", now)
            return


# Stopping


def warn(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    if worker.state == WorkerState.RESERVED:
        _remove(job, worker, now)
    elif worker.state != WorkerState.STOPPING:
        worker.state = WorkerState.STOPPING
        job.announce(Event.TYPE_WORKER_STOPPING, f"It is giving up {_place(worker)}.")


def _stop(job: JobRecord, next_state: State, reason: str, now: float) -> None:
    job.next_state, job.reason = next_state, reason
    if next_state == State.PAUSED:
        job.restart = None
    for worker in list(job.workers):
        warn(job, worker, now)
    _settle(job, now)


def _remove(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    job.workers.remove(worker)
    job.ended_workers.append(worker)
    worker.state, worker.ended_at = WorkerState.ENDED, now
    if worker.is_chief:
        job.chief_address, job.resizes_of_chief, job.fit_returned = "", 0, False
    job.announce(Event.TYPE_WORKER_ENDED, f"It no longer holds {_place(worker)}.")


def _settle(job: JobRecord, now: float) -> None:
    if job.workers or job.next_state is None:
        return
    job.state, job.next_state = job.next_state, None
    job.held_seconds += now - (job.held_since or now)
    job.held_since, job.waiting_since, job.queue_place = None, now, 0
    job.reached_fit, job.worker_limit = False, None
    if job.state != State.SUCCEEDED:
        job.worker_limit_reason = ""
    if job.state in ENDED:
        job.ended_at = now
    else:
        job.exit_code = None
    job.announce(
        Event.TYPE_JOB_ENDED if job.state in ENDED else Event.TYPE_JOB_CHANGED, f"It is now {job.state}."
    )


def _place(worker: WorkerRecord) -> str:
    return ", ".join(worker.device_ids) or f"CPUs on {worker.node}"
