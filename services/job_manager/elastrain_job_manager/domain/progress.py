"""What a chief's report changes in its job's record."""

from elastrain.base.units import count_of
from elastrain.v1.event_pb2 import Event
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager.domain import lifecycle, pausing, runs
from elastrain_job_manager.domain.records import JobRecord, WorkerState
from elastrain_job_manager.domain.stopping import warn

MAX_METRICS = 100
MAX_REASON_CHARACTERS = 2000

_JOINING = (WorkerState.WARMING_UP, WorkerState.READY, WorkerState.RUNNING)


def apply_report(job: JobRecord, report: ReportProgressRequest, now: float) -> None:
    could_be_suspended = lifecycle.can_be_suspended(job)
    if report.fit_index != job.fit_index:
        job.worker_limit, job.worker_limit_reason = None, ""
        job.input, job.no_data_workers_reason = None, ""
    if (True, report.resumable, report.fit_index) != (job.reached_fit, job.resumable, job.fit_index):
        job.announce(Event.TYPE_JOB_CHANGED, f"It reached fit call {report.fit_index + 1}.")
    job.reached_fit, job.resumable, job.fit_index = True, report.resumable, report.fit_index
    job.chief_address, job.weights_sha256 = report.chief_address, report.weights_sha256
    job.fit_returned = report.fit_returned
    job.step, job.last_step = max(report.step, 0), max(report.last_step, 0)
    job.metrics = {name: repr(value) for name, value in sorted(report.metrics.items())[:MAX_METRICS]}
    job.peak_bytes = max(report.peak_memory_bytes, 0) or job.peak_bytes
    _note_checkpoints(job, report, now)
    if report.is_outside_fit:
        lifecycle.keep_only_chief(job, now)
    elif job.is_outside_fit:
        job.is_outside_fit = False
        job.announce(Event.TYPE_JOB_CHANGED, "It is inside a fit.")
    if not (could_be_suspended or job.events) and lifecycle.can_be_suspended(job):
        job.announce(Event.TYPE_JOB_CHANGED, "It can be suspended without losing work.")
    if report.HasField("input"):
        _note_input(job, report)
    if report.single_worker_reason:
        lifecycle.stop_growing(job, max(report.worker_limit, 1), report.single_worker_reason)

    for resize in report.resizes[max(job.resizes_of_chief - report.first_resize, 0) :]:
        pause = resize.pause.ToMicroseconds() / 1e6
        lifecycle.record_resize(job, resize.from_workers, resize.to_workers, resize.step, pause)
    job.resizes_of_chief = max(job.resizes_of_chief, report.first_resize + len(report.resizes))

    for worker in list(job.workers):
        if worker.is_chief:
            continue
        if worker.id in report.silent_ids:
            warn(job, worker, now)
        elif worker.state == WorkerState.RESERVED and (
            report.worker_limit > 1 or not report.single_worker_reason
        ):
            worker.state = WorkerState.STARTING
        elif worker.state in _JOINING and worker.id in report.member_ids:
            worker.state = WorkerState.RUNNING
        elif worker.state in _JOINING:
            worker.state = WorkerState.READY if worker.id in report.ready_ids else WorkerState.WARMING_UP
    for worker in job.data_workers:
        if worker.id in report.silent_ids:
            warn(job, worker, now)
        elif worker.id in report.data_worker_ids and worker.state != WorkerState.STOPPING:
            worker.state = WorkerState.RUNNING


def _note_checkpoints(job: JobRecord, report: ReportProgressRequest, now: float) -> None:
    if report.HasField("inexact_since_step"):
        pausing.mark_inexact(job, report.inexact_since_step)
    reason = report.inexact_resume_reason[:MAX_REASON_CHARACTERS]
    if reason and not job.inexact_resume_reason:
        job.announce(Event.TYPE_JOB_CHANGED, "It could not resume exactly, so it is not suspended.", reason)
    job.inexact_resume_reason = reason

    has_failed = report.failed_checkpoints > job.failed_checkpoints
    job.failed_checkpoints = max(job.failed_checkpoints, report.failed_checkpoints)
    if has_failed:
        was_known = bool(job.checkpoint_error)
        job.checkpoint_error = report.checkpoint_error[:MAX_REASON_CHARACTERS] or "It gave no cause."
        if not (was_known or job.pause_requested_by):
            job.announce(Event.TYPE_JOB_CHANGED, "A checkpoint failed.", job.checkpoint_error)
        pausing.checkpoint_failed(job)
    elif not report.checkpoint_error:
        job.checkpoint_error = ""
    if job.pause_requested_by and not runs.is_inside_elastic_fit(job):
        _pause_outside_fit(job, now)


def _pause_outside_fit(job: JobRecord, now: float) -> None:
    if runs.can_resume(job):
        pausing.finish_pause(job, job.pause_requested_by, now)
    else:
        job.checkpoint_error = "It has gone on to a fit call that has no checkpoints."
        pausing.checkpoint_failed(job)


def _note_input(job: JobRecord, report: ReportProgressRequest) -> None:
    wanted_before, waiting = lifecycle.data_worker_range(job)[1], report.input.wait_fraction
    job.input = {
        "cut": report.input.cut[:1000].replace("\0", ""),
        "can_use_data_workers": report.input.can_use_data_workers,
        "wait_fraction": round(min(waiting, 1.0), 3) if waiting > 0 else 0.0,
        "wanted_data_workers": report.input.wanted_data_workers,
    }
    if (wanted := lifecycle.data_worker_range(job)[1]) != wanted_before:
        job.announce(
            Event.TYPE_JOB_CHANGED,
            f"It waits for input {job.input['wait_fraction']:.0%} of the time, and asks for "
            f"{count_of(wanted, 'data worker')}.",
        )
