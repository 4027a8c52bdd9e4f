"""Workers whose exit or files are still to come: their node fell silent, or could not store the files.

Silence does not prove that a worker has died. So the job remembers it, and takes its result when it comes.
"""

from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager.domain import exits, runs
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord
from elastrain_job_manager.domain.stopping import await_worker, erase_unneeded_secrets, settle


def is_worth_waiting_for(job: JobRecord, worker: WorkerRecord) -> bool:
    """Giving it up would only fail its job, while the node may yet return with the worker unharmed."""
    is_wanted = job.next_state in (None, State.SUCCEEDED)
    if is_wanted and job.frozen_workers and job.state == State.PAUSED:
        return True
    loses_work = runs.must_start_over(job) or runs.is_in_use(job)
    return is_wanted and runs.keeps_files(job, worker) and loses_work and not runs.has_retry(job)


def fell_silent(job: JobRecord, worker: WorkerRecord) -> None:
    if job.has_run and runs.keeps_files(job, worker):
        await_worker(job, worker, is_coming=False)


def node_is_silent(job: JobRecord, node: str, now: float) -> None:
    """The job waits no longer for files from there."""
    for each in job.awaited:
        each["is_coming"] &= each["node"] != node
    settle(job, now)


def node_is_back(job: JobRecord, node: str) -> None:
    """The job does not start again until the node has said how its workers ended."""
    for each in [each for each in job.awaited if each["node"] == node]:
        each["is_coming"] = True
        if worker := job.worker(each["worker"]):
            _stop_awaiting(job, worker)


def worker_reported(
    job: JobRecord, worker: WorkerRecord, end: WorkerExit, has_saved: bool, now: float
) -> None:
    """`has_saved` tells whether its files hold something to resume from."""
    was_counted = any(each["worker"] == worker.id and each["unsent"] for each in job.awaited)
    _stop_awaiting(job, worker)
    job.ended_workers.append(worker)
    is_latest = worker.generation == job.generation
    if end.files_digest and (is_latest or worker.run != job.run):
        worker.files_digest = end.files_digest
    elif end.files_digest:  # the run has gone on from earlier files, and these must not mix with its own
        worker.late_files_digest = end.files_digest
    if is_latest and has_saved and not job.resumable:
        job.carried_digest = job.carried_digest or end.files_digest
    what = "its files" if end.files_digest else "its end"
    job.announce(Event.TYPE_JOB_CHANGED, f"{worker.node} has reported {what}.", end.node_error)
    if end.node_error and was_counted and is_latest and job.next_state == State.SUCCEEDED:
        exits.fail_for_its_node(job, end.node_error, now)
    elif is_latest and not was_counted and exits.has_finished(end):
        exits.count_as_finished(job, now)
    settle(job, now)
    erase_unneeded_secrets(job)


def _stop_awaiting(job: JobRecord, worker: WorkerRecord) -> None:
    worker.is_awaited = False
    job.awaited = [each for each in job.awaited if each["worker"] != worker.id]
