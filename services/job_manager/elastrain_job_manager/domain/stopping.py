"""The two halves of every stop.

A job changes state only when its workers are gone, because until then it holds their devices. So `stop` warns
the workers and sets `next_state`, and `settle` moves there after the last one.
"""

from elastrain.base.units import format_size
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import (
    ENDED,
    Awaited,
    JobRecord,
    State,
    StopCause,
    WorkerRecord,
    WorkerState,
)

_HELD = "It is held, since it could not go on exactly."


def warn(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    if worker.state == WorkerState.RESERVED:
        remove(job, worker, now)
    elif worker.state != WorkerState.STOPPING:
        worker.state = WorkerState.STOPPING
        job.announce(Event.TYPE_WORKER_STOPPING, f"It is giving up {place(worker)}.")


def stop(
    job: JobRecord, next_state: State, reason: str, now: float, cause: StopCause = StopCause.OTHER
) -> None:
    if job.pause_requested_by and next_state == State.QUEUED:
        next_state, reason = State.PAUSED, f"Paused by {job.pause_requested_by}, at an earlier checkpoint."
    job.next_state, job.reason, job.stop_cause, job.pause_requested_by = next_state, reason, cause, ""
    if next_state == State.PAUSED:
        job.restart = None
    for worker in job.everyone:
        worker.successor = None
        warn(job, worker, now)
    settle(job, now)


def interrupt(job: JobRecord, reason: str, now: float) -> None:
    """What follows is decided once its workers are gone, since it may save its first files as it stops."""
    stop(job, State.QUEUED, reason, now, StopCause.INTERRUPTED)


def hold(job: JobRecord, reason: str, now: float) -> None:
    if (job.stop_cause, job.hold_reason) != (StopCause.HELD, reason):
        job.hold_reason = reason
        job.announce(Event.TYPE_JOB_CHANGED, _HELD, reason)
        stop(job, State.PAUSED, _HELD, now, StopCause.HELD)


def await_worker(job: JobRecord, worker: WorkerRecord, *, is_coming: bool, unsent: str = "") -> None:
    worker.is_awaited = True
    job.awaited = [each for each in job.awaited if each["worker"] != worker.id]
    job.awaited.append(Awaited(worker=worker.id, node=worker.node, is_coming=is_coming, unsent=unsent))


def remove(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    (job.data_workers if worker.is_data_worker else job.frozen_workers or job.workers).remove(worker)
    job.ended_workers.append(worker)
    worker.state, worker.ended_at = WorkerState.ENDED, now
    if worker.is_chief:
        job.chief_address, job.resizes_of_chief, job.fit_returned = "", 0, False
        job.failed_checkpoints, job.is_outside_fit = 0, False
    job.announce(Event.TYPE_WORKER_ENDED, f"It no longer holds {place(worker)}.")


def settle(job: JobRecord, now: float) -> None:
    if job.everyone or job.next_state is None:
        return
    job.held_seconds += max(now - (job.held_since or now), 0)
    job.held_since = None
    if _lacks_files(job):
        return
    if job.next_state == State.QUEUED and job.stop_cause == StopCause.INTERRUPTED:
        _decide_what_follows(job)
    if job.next_state == State.QUEUED and job.frozen_as == State.PAUSED:  # a retry waits for the resume
        job.next_state = State.PAUSED
    job.frozen_as, job.frozen_at, job.expected_start, job.unknown_start = "", None, None, ""
    job.state, job.next_state = job.next_state, None
    job.waiting_since, job.queue_place = now, 0
    if job.state not in ENDED and not (job.has_run and runs.can_resume(job)):
        job.device_type = ""  # from the top, any type keeps it exact
    job.reached_fit, job.worker_limit, job.idle_since = False, None, None
    job.idle_pause_at = None
    job.no_data_workers_reason = "" if job.state not in ENDED else job.no_data_workers_reason
    if job.state != State.SUCCEEDED:
        job.worker_limit_reason = ""
    if job.state in ENDED:
        job.ended_at = now
        erase_unneeded_secrets(job)
    else:
        job.exit_code = None
    job.announce(
        Event.TYPE_JOB_ENDED if job.state in ENDED else Event.TYPE_JOB_CHANGED, f"It is now {job.state}."
    )


def erase_unneeded_secrets(job: JobRecord) -> None:
    """An ended job needs them to go on after a time limit, and to mask a log that a node has yet to send."""
    can_go_on = job.stop_cause == StopCause.OUT_OF_TIME and not runs.must_start_over(job)
    if job.state in ENDED and not (can_go_on or job.awaited):
        erase_secrets(job)


def erase_secrets(job: JobRecord) -> None:
    job.spec.secrets.update(dict.fromkeys(job.spec.secrets, ""))


def _lacks_files(job: JobRecord) -> bool:
    """A job has not succeeded until its outputs can be fetched. What its owner asks for never waits."""
    return job.next_state not in (State.CANCELLED, State.PAUSED) and any(
        each["unsent"] and (each["is_coming"] or job.next_state == State.SUCCEEDED) for each in job.awaited
    )


def _decide_what_follows(job: JobRecord) -> None:
    if runs.must_start_over(job):
        job.failures += 1
        if job.failures <= job.spec.retries:
            job.reason += f" It cannot resume, so retry {job.failures} of {job.spec.retries} follows."
        else:
            job.next_state, job.exit_code = State.FAILED, None
            job.reason += " It cannot resume, and has no retry left, so it does not run again."
        job.announce(Event.TYPE_JOB_CHANGED, job.reason)
    elif runs.is_in_use(job):  # started again, it would hold a device for nobody
        job.next_state = State.PAUSED
    elif job.inexact_resume_reason:
        job.next_state, job.reason, job.stop_cause = State.PAUSED, _HELD, StopCause.HELD
        job.hold_reason = job.inexact_resume_reason
        job.announce(Event.TYPE_JOB_CHANGED, _HELD, job.hold_reason)


def place(worker: WorkerRecord) -> str:
    if worker.is_data_worker:
        return f"a data worker on {worker.node}"
    share = f"{format_size(worker.grant_bytes)} of " if worker.shared else ""
    return share + (", ".join(worker.device_ids) or f"CPUs on {worker.node}")
