"""When a job that has stopped can go on, and when it would have to start again from the top.

A run lasts through suspensions and resumes, and each start within it is a generation. Only a job that cannot
resume gets a second run. That begins with empty folders, and needs its owner's leave.
"""

from collections.abc import Sequence

from elastrain.base import job_spec
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord, staying


def can_resume(job: JobRecord) -> bool:
    """From the runtime's checkpoints, or from its own files."""
    return job.resumable or job.spec.resumable or bool(job.carried_digest)


def must_start_over(job: JobRecord) -> bool:
    return job.has_run and not can_resume(job)


def stop_loses_work(job: JobRecord) -> bool:
    return bool(staying(job.workers or job.frozen_workers)) and (must_start_over(job) or is_in_use(job))


def is_in_use(job: JobRecord) -> bool:
    """A shell or a notebook that has started. A stop keeps its files, but not what its programs hold."""
    return bool(job.spec.interactive) and job.state == State.RUNNING


def has_retry(job: JobRecord) -> bool:
    return job.failures < job.spec.retries


def is_inside_elastic_fit(job: JobRecord) -> bool:
    return (
        bool(job.workers)
        and job.chief is not None
        and job.reached_fit
        and job.resumable
        and not job.fit_returned
    )


def keeps_files(job: JobRecord, worker: WorkerRecord) -> bool:
    """Whether it runs the user's program. The workers that join a live job do not."""
    return worker.is_chief or not (job_spec.is_live(job.spec) or worker.is_data_worker)


def begin_generation(job: JobRecord, programs: int) -> None:
    """`programs` is how many processes have to finish for the job to succeed."""
    if must_start_over(job):
        _begin_run(job)
    job.generation += 1
    job.unfinished_workers = programs


def _begin_run(job: JobRecord) -> None:
    job.run, job.has_run, job.restart = job.run + 1, False, None
    job.fit_index = job.step = job.last_step = job.kills = 0
    job.metrics, job.weights_sha256, job.input, job.pace_window = {}, "", None, None
    job.reported, job.reported_step, job.report_count = {}, 0, 0
    job.inexact_since_step, job.inexact_resume_reason, job.checkpoint_error = None, "", ""
    job.announce(Event.TYPE_JOB_CHANGED, f"Run {job.run} starts from the top, with empty folders.")


def last_generation(left: Sequence[WorkerRecord]) -> list[WorkerRecord]:
    """Of one run's workers that have stored files, oldest first: those that stored last, by rank."""
    newest = max((worker.generation for worker in left), default=0)
    by_rank = {worker.rank: worker for worker in left if worker.generation == newest}
    return [by_rank[rank] for rank in sorted(by_rank)]
