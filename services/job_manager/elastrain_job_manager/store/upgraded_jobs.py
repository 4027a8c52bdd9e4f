"""Finishes the upgrade of jobs that began under database revision 0004 or earlier.

Those were taken to resume from any file that they had left, even if it was only an output. The migration
cannot tell which have really saved something, since that is in their blobs.
"""

import contextlib

from elastrain.base.errors import ElastrainError
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import State, StopCause
from elastrain_job_manager.domain.stopping import stop
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.carried import has_checkpoint

_REASON = "Paused at the upgrade, since it had been stopped midway."


def review_upgraded_jobs(tx: Transaction, blobs: BlobStore) -> None:
    """As the job manager starts. A second call changes nothing."""
    for job in tx.jobs_begun_before_generations():
        with tx.changing(job):
            with contextlib.suppress(ElastrainError):  # a damaged listing holds the job at its next start
                if job.carried_digest and not has_checkpoint(
                    blobs.entries(f"jobs/{job.id}", job.carried_digest)
                ):
                    job.carried_digest = ""
            is_waiting = job.state == State.QUEUED and not job.workers
            if is_waiting and job.stop_cause == StopCause.INTERRUPTED and runs.must_start_over(job):
                stop(job, State.PAUSED, _REASON, tx.now)
