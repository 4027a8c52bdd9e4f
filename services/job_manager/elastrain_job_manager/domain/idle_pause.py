"""A shell or a notebook that nobody uses gives its device back, after a warning."""

from elastrain.base.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.domain.stopping import stop

_LONGEST_WARNING_SECONDS = 600.0


def is_due(job: JobRecord, idle_seconds: float, limit_seconds: float, now: float) -> bool:
    """Whether `review` would change it. A limit of 0 stands for never."""
    if not runs.is_in_use(job) or job.next_state:
        return False
    if job.idle_pause_at is None:
        return _deserves_a_warning(idle_seconds, limit_seconds)
    # Both, so that a date that jumps cuts no warning short.
    is_over = now >= job.idle_pause_at and idle_seconds >= limit_seconds
    return is_over or not _deserves_a_warning(idle_seconds, limit_seconds)


def review(job: JobRecord, idle_seconds: float, limit_seconds: float, now: float) -> None:
    """The warning lasts its whole time, also if the job manager was down when it was due."""
    if not is_due(job, idle_seconds, limit_seconds, now):
        return
    if job.idle_pause_at is None:
        job.idle_pause_at = now + _warning_seconds(limit_seconds)
        job.announce(Event.TYPE_JOB_IDLE, warning(job, now))
    elif _deserves_a_warning(idle_seconds, limit_seconds):
        job.idle_pause_at = None
        stop(job, State.PAUSED, f"It was paused after {format_duration(limit_seconds)} without use.", now)
    else:
        job.idle_pause_at = None
        job.announce(Event.TYPE_JOB_CHANGED, "It is in use again, and will not be paused.")


def warning(job: JobRecord, now: float) -> str:
    """Empty while there is none."""
    if job.idle_pause_at is None:
        return ""
    left = format_duration(max(round(job.idle_pause_at - now), 1))
    return f"It is idle, and will be paused in {left} unless it is used. Only its files will be kept."


def _warning_seconds(limit_seconds: float) -> float:
    return min(limit_seconds / 2, _LONGEST_WARNING_SECONDS)


def _deserves_a_warning(idle_seconds: float, limit_seconds: float) -> bool:
    return bool(limit_seconds) and idle_seconds >= limit_seconds - _warning_seconds(limit_seconds)
