"""Deletes the files of ended jobs, if someone asks or the admin has set a time, and unused uploads."""

import asyncio
import contextlib
import logging
import shutil
import time

from elastrain.base.errors import ConflictError, ElastrainError
from elastrain.base.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.domain.records import ENDED, JobRecord
from elastrain_job_manager.domain.stopping import erase_secrets
from elastrain_job_manager.store import pipelines
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.transaction import Transaction

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3600.0
_UNCLAIMED_SECONDS = 3600.0  # an upload is stored before the job that names it


class Expiry:
    def __init__(self, database: Database, blobs: BlobStore, logs: LogStore) -> None:
        self._database, self._blobs, self._logs = database, blobs, logs

    async def run(self, keep_seconds: float) -> None:
        """Ages are counted in rounds, since the date can be wrong by years. 0 keeps jobs' files for ever."""
        round_seconds = min(_ROUND_SECONDS, keep_seconds / 4 or _ROUND_SECONDS)
        while True:
            await asyncio.sleep(round_seconds)
            try:
                await self.make_a_round(round_seconds, keep_seconds)
            except Exception as error:
                log.error(
                    "Deleting old files failed: %s", error, exc_info=not isinstance(error, ElastrainError)
                )

    async def make_a_round(self, passed_seconds: float, keep_seconds: float) -> None:
        await self._database.write(lambda tx: tx.age_ended_jobs(passed_seconds))
        if keep_seconds:
            cause = f"Its files expired after {format_duration(keep_seconds)}, as set with --keep-files."
            for job_id in await self._database.read(lambda tx: tx.ids_kept_for(keep_seconds)):
                with contextlib.suppress(ConflictError):  # another job needs them: a later round tries again
                    await self.delete_files_of(job_id, cause)
        for user in await self._database.read(Transaction.users):
            await self.delete_unused_uploads(user.name, time.time() - _UNCLAIMED_SECONDS)

    async def delete_files_of(self, job_id: int, cause: str) -> JobRecord:
        def mark(tx: Transaction) -> JobRecord:
            with tx.changing(tx.job(job_id)) as job:
                if not job.files_expired:
                    job.files_expired, job.files_removal = True, cause
                    erase_secrets(job)
                    job.announce(Event.TYPE_JOB_CHANGED, cause)
            return job

        if (job := await self._database.read(lambda tx: tx.job(job_id))).state not in ENDED:
            raise ConflictError(f"Job {job_id} is {job.state}, and still needs its files. Cancel it first.")
        if takers := await self._database.read(lambda tx: pipelines.jobs_that_need(tx, job)):
            raise ConflictError(
                f"The outputs of job {job_id} are an input of job {takers[-1]}. Wait for that, or cancel it."
            )
        # Files first, since a full disk takes no commit.
        await asyncio.to_thread(self._logs.delete, job_id)
        await asyncio.to_thread(shutil.rmtree, self._blobs.folder(f"jobs/{job_id}"), ignore_errors=True)
        return await self._database.write(mark)

    async def delete_unused_uploads(self, user: str, sent_before: float) -> None:
        """A submit that finds a file already stored counts as having sent it."""
        parent = f"users/{user}"

        def delete(workdirs: set[str]) -> None:
            used = set(workdirs)
            for digest in workdirs:
                with contextlib.suppress(ElastrainError):
                    used.update(entry.digest for entry in self._blobs.entries(parent, digest))
            for path in self._blobs.folder(parent).glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if path.name not in used and path.stat().st_mtime <= sent_before:
                        path.unlink()

        await asyncio.to_thread(delete, await self._database.read(lambda tx: tx.workdirs_in_use(user)))
