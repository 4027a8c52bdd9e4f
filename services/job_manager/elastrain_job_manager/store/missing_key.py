"""What becomes of jobs whose secrets no key opens. They never run without them."""

from elastrain.base.errors import ConflictError
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.domain.stopping import stop
from elastrain_job_manager.store.secrets_key import KEY_VARIABLE
from elastrain_job_manager.store.transaction import Transaction

_REASON = "Paused, since the job manager lacks the key to its secrets. Submit it again, or ask an admin."


def jobs_without_key(tx: Transaction) -> list[JobRecord]:
    return [job for job in tx.scheduled_jobs() if not tx.keyring.opens(job.spec)]


def pause_jobs_without_key(tx: Transaction) -> None:
    """As the job manager starts. A job that runs would lose its work, so then it does not start."""
    for job in jobs_without_key(tx):
        if job.everyone:
            raise ConflictError(
                f"Job {job.id} runs with secrets whose key is missing. Put it back, in the file secrets-key "
                f"of ELASTRAIN_HOME or in {KEY_VARIABLE}. If it is lost, use `backup`, then `restore "
                "--replace`."
            )
        with tx.changing(job):
            stop(job, State.PAUSED, _REASON, tx.now)
