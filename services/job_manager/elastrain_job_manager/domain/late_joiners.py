"""Workers that were added to a live job and hold their devices, but never get to train."""

from collections.abc import Mapping

from elastrain.base.units import count_of, format_duration
from elastrain_job_manager.domain import lifecycle
from elastrain_job_manager.domain.records import JobRecord, WorkerRecord, WorkerState, staying
from elastrain_job_manager.domain.stopping import warn

_LEAST_SECONDS = 60.0
_MOST_SECONDS = 1800.0


def joining(job: JobRecord) -> list[WorkerRecord]:
    """Not those that still install packages, which the chief may have found ready on its own node."""
    return [
        w for w in job.workers if w.state == WorkerState.WARMING_UP and not w.is_chief and job.chief_address
    ]


def overdue(job: JobRecord, seconds_joining: Mapping[int, float]) -> list[WorkerRecord]:
    """`seconds_joining` is by worker id."""
    return [w for w in joining(job) if seconds_joining.get(w.id, 0.0) > _seconds_allowed(job, w)]


def release(job: JobRecord, seconds_joining: Mapping[int, float], now: float) -> None:
    if late := overdue(job, seconds_joining):
        allowed = format_duration(round(_seconds_allowed(job, late[0])))
        for worker in late:
            warn(job, worker, now)
        reason = (
            f"It gave back the devices of {count_of(len(late), 'added worker')} that had not reached its fit "
            f"call after {allowed}. It can grow again at its next fit call, or after `elastrain resize`."
        )
        lifecycle.stop_growing(job, len(staying(job.workers)), reason)


def _seconds_allowed(job: JobRecord, worker: WorkerRecord) -> float:
    """A worker runs the same script as the chief, so it should need no longer than the chief has had."""
    head_start = worker.created_at - job.chief.created_at if job.chief else 0.0
    return min(_LEAST_SECONDS + 2 * abs(head_start), _MOST_SECONDS)
