"""Pauses, holds and resumes. A hold is a pause that the cluster makes, since going on would not be exact."""

from collections.abc import Collection

from elastrain.base import job_spec, job_status
from elastrain.base.errors import ConflictError, InvalidInputError
from elastrain.base.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain import freezing, runs
from elastrain_job_manager.domain.lifecycle import require_not_ending
from elastrain_job_manager.domain.records import ENDED, JobRecord, State, StopCause
from elastrain_job_manager.domain.stopping import hold, stop


def pause(job: JobRecord, by: str, now: float, *, force: bool = False) -> None:
    """Inside an elastic fit, the job stops only once its chief has saved a checkpoint.

    A job that could not resume is frozen.
    """
    if (job.next_state or job.state) == State.PAUSED:
        return
    require_not_ending(job, "paused")
    if runs.is_in_use(job) and not force:
        raise ConflictError(
            f"Job {job.id} was not paused, since that would end the programs in it. With --force it stops "
            "anyway, and keeps its files."
        )
    must_freeze = not force and (runs.stop_loses_work(job) or freezing.is_under_way(job))
    if must_freeze and (obstacle := freezing.obstacle(job)):
        raise ConflictError(job_status.refusal_to_pause(str(job.id), obstacle))
    if must_freeze or (job.frozen_at is not None and not job.next_state):
        freezing.freeze(job, State.PAUSED, f"Paused by {by}.", now)
    elif force or job.next_state or not runs.is_inside_elastic_fit(job):
        finish_pause(job, by, now)
    elif not job.pause_requested_by:
        job.pause_requested_by, job.checkpoint_error = by, ""
        job.announce(Event.TYPE_JOB_CHANGED, f"{by} asked for a pause, so it saves a checkpoint.")


def finish_pause(job: JobRecord, by: str, now: float) -> None:
    stop(job, State.PAUSED, f"Paused by {by}.", now)


def what_a_resume_costs(job: JobRecord) -> str:
    """Asked anew each time, since a job may save its first files as it stops."""
    if job.spec.interactive:
        return f"Its files are kept. `elastrain attach {job.id}` starts it again."
    if job.frozen_workers:
        return ""
    if runs.must_start_over(job):
        return "It has saved nothing to resume from, so a resume starts it from the top, with empty folders."
    if job.inexact_resume_reason:
        return f"Only `elastrain resume {job.id} --inexact` will go on. {job.inexact_resume_reason}"
    return ""


def chief_holds(job: JobRecord, reason: str, now: float) -> None:
    if job.next_state in ENDED:
        return
    if reason:
        hold(job, reason, now)
    elif job.pause_requested_by:
        finish_pause(job, job.pause_requested_by, now)


def checkpoint_failed(job: JobRecord) -> None:
    if job.pause_requested_by:
        job.pause_requested_by = ""
        news = "It was not paused, since its checkpoint failed."
        job.announce(Event.TYPE_JOB_CHANGED, news, job.checkpoint_error)


def resume(
    job: JobRecord,
    by: str,
    device_types: Collection[str],
    now: float,
    *,
    inexact: bool = False,
    limit_seconds: float | None = None,
) -> None:
    """`device_types` are those that the job could get. If it cannot go on exactly, it ends up held."""
    is_out_of_time = job.state == State.FAILED and job.stop_cause == StopCause.OUT_OF_TIME
    if is_out_of_time:
        _require_that_it_can_go_on(job, limit_seconds)
    else:
        require_not_ending(job, "resumed")
    if limit_seconds is not None:
        _set_time_limit(job, limit_seconds, by)
    if job.pause_requested_by:
        job.pause_requested_by = ""
        job.announce(Event.TYPE_JOB_CHANGED, f"{by} called off the pause.")

    if job.frozen_as == State.PAUSED and not job.next_state:
        freezing.freeze(job, State.QUEUED, f"Resumed by {by}.", now)
    if job.frozen_as and not job.next_state:
        return
    is_stopped = is_out_of_time or State.PAUSED in (job.state, job.next_state)
    lacks_its_type = bool(job.device_type and device_types and job.device_type not in device_types)
    if inexact and (is_stopped or not job.workers):
        job.inexact_generation = job.generation + 1
        if lacks_its_type:
            job.device_type = ""
            mark_inexact(job, job.step)
    if not is_stopped:
        return
    if is_out_of_time:
        job.ended_at, job.kept_seconds, job.error_output = None, None, ""
    if not inexact and runs.can_resume(job) and job.inexact_resume_reason:
        hold(job, job.inexact_resume_reason, now)
    elif not inexact and runs.can_resume(job) and lacks_its_type:
        others = ", ".join(sorted(device_types))
        hold(job, f"It has run on {job.device_type}, and the nodes that are online have only {others}.", now)
    else:
        job.frozen_as = job.frozen_as and State.QUEUED
        stop(job, State.QUEUED, f"Resumed by {by}.", now)


def mark_inexact(job: JobRecord, step: int, cause: str = "") -> None:
    if job.inexact_since_step is None:
        job.inexact_since_step = step
        news = f"From step {step} on, it may differ from a run that never stopped."
        job.announce(Event.TYPE_JOB_CHANGED, news, cause)


def _require_that_it_can_go_on(job: JobRecord, limit_seconds: float | None) -> None:
    if job.files_expired:
        raise ConflictError(f"Job {job.id} cannot be resumed: its files have been deleted.")
    if runs.must_start_over(job):
        raise ConflictError(
            f"Job {job.id} cannot be resumed: it saved nothing to go on from. Submit it again, with a longer "
            "time limit."
        )
    if not all(job.spec.secrets.values()):
        raise ConflictError(f"Job {job.id} cannot be resumed: its secrets were erased when it ended.")
    if limit_seconds is None:
        raise ConflictError(f"Job {job.id} has run out of time. Give it a longer limit, with --time-limit.")


def _set_time_limit(job: JobRecord, seconds: float, by: str) -> None:
    if seconds > job_spec.MAX_DURATION_SECONDS:
        raise InvalidInputError(f"time_limit: the most is {format_duration(job_spec.MAX_DURATION_SECONDS)}.")
    if seconds <= job.counted_seconds:
        raise InvalidInputError(
            f"time_limit: it counts all of a job's starts, and job {job.id} has used "
            f"{format_duration(job.counted_seconds)}. Give more than that."
        )
    job.spec.time_limit.FromMilliseconds(round(seconds * 1000))
    job.announce(Event.TYPE_JOB_CHANGED, f"{by} set its time limit to {format_duration(seconds)}.")
