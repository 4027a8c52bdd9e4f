"""Which of a job's workers a person can reach, and under which ranks."""

from elastrain.base import interactive
from elastrain.base.errors import ConflictError, NotFoundError
from elastrain.base.units import count_of
from elastrain_job_manager.domain import views
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord


def ranked_workers(job: JobRecord) -> list[WorkerRecord]:
    """As `status` lists them."""
    if job.state != State.RUNNING:
        raise ConflictError(f"Job {job.id} does not run: it is {job.state}. {job.reason}")
    by_id = {worker.id: worker for worker in job.workers}
    return [by_id[shown.id] for shown in views.public_job(job).workers]


def worker_at(job: JobRecord, rank: int) -> WorkerRecord:
    workers = ranked_workers(job)
    if not 0 <= rank < len(workers):
        raise NotFoundError(f"Job {job.id} has no worker {rank}. It has {count_of(len(workers), 'worker')}.")
    if not workers[rank].pid:
        raise ConflictError(f"Worker {rank} of job {job.id} has no process yet.")
    return workers[rank]


def require_kind(job: JobRecord, kind: str) -> None:
    if interactive.kind_of(job.spec) != kind:
        raise ConflictError(f"Job {job.id} is no {kind}. `elastrain exec {job.id}` gives a shell beside it.")
