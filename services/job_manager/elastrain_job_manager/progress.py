"""What a chief's report changes in its job's record."""

from elastrain.v1.event_pb2 import Event
from elastrain.v1.worker_service_pb2 import ReportProgressRequest
from elastrain_job_manager import lifecycle
from elastrain_job_manager.records import JobRecord, WorkerState

MAX_METRICS = 100

_JOINING = (WorkerState.WARMING_UP, WorkerState.READY, WorkerState.RUNNING)


def apply_report(job: JobRecord, report: ReportProgressRequest, now: float) -> None:
    if report.fit_index != job.fit_index:
        job.worker_limit, job.worker_limit_reason = None, ""
    if (True, report.resumable, report.fit_index) != (job.reached_fit, job.resumable, job.fit_index):
        job.announce(Event.TYPE_JOB_CHANGED, f"It reached fit call {report.fit_index + 1}.")
    job.reached_fit, job.resumable, job.fit_index = True, report.resumable, report.fit_index
    job.chief_address, job.weights_sha256 = report.chief_address, report.weights_sha256
    job.fit_returned = report.fit_returned
    job.step, job.last_step = report.step, report.last_step
    job.metrics = {name: repr(value) for name, value in sorted(report.metrics.items())[:MAX_METRICS]}
    if report.single_worker_reason:
        lifecycle.stop_growing(job, 1, report.single_worker_reason)

    for resize in report.resizes[max(job.resizes_of_chief - report.first_resize, 0) :]:
        pause = resize.pause.ToMicroseconds() / 1e6
        lifecycle.record_resize(job, resize.from_workers, resize.to_workers, resize.step, pause)
    job.resizes_of_chief = max(job.resizes_of_chief, report.first_resize + len(report.resizes))

    for worker in list(job.workers):
        if worker.is_chief:
            continue
        if worker.id in report.silent_ids:
            lifecycle.warn(job, worker, now)
        elif worker.state == WorkerState.RESERVED and not report.single_worker_reason:
            worker.state = WorkerState.STARTING
        elif worker.state in _JOINING and worker.id in report.member_ids:
            worker.state = WorkerState.RUNNING
        elif worker.state in _JOINING:
            worker.state = WorkerState.READY if worker.id in report.ready_ids else WorkerState.WARMING_UP
