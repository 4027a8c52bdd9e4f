"""Deletes the files of jobs that ended long ago, and uploads that no remaining job uses."""

import asyncio
import contextlib
import logging
import shutil
import time

from elastrain.errors import ConflictError, ElastrainError
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.records import ENDED, JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3600.0
_UNCLAIMED_SECONDS = 3600.0  # a blob is stored before the job or the checkpoint that names it


class Expiry:
    def __init__(self, database: Database, blobs: BlobStore, logs: LogStore) -> None:
        self._database, self._blobs, self._logs = database, blobs, logs

    async def run(self, keep_seconds: float) -> None:
        while keep_seconds:
            try:
                for job_id in await self._database.read(
                    lambda tx: tx.ids_ended_before(tx.now - keep_seconds)
                ):
                    await self.delete_files_of(job_id, "Its files have expired.")
                for user in await self._database.read(Transaction.users):
                    await self.delete_unused_uploads(user.name)
            except Exception:
                log.exception("Deleting old files failed")
            await asyncio.sleep(min(_ROUND_SECONDS, keep_seconds))

    async def delete_files_of(self, job_id: int, news: str) -> JobRecord:
        def mark(tx: Transaction) -> JobRecord:
            with tx.changing(tx.job(job_id)) as job:
                if not job.files_expired:
                    job.files_expired = True
                    job.announce(Event.TYPE_JOB_CHANGED, news)
            return job

        if (job := await self._database.read(lambda tx: tx.job(job_id))).state not in ENDED:
            raise ConflictError(f"Job {job_id} is {job.state}, and still needs its files. Cancel it first.")
        # Files first, since a full disk takes no commit.
        await asyncio.to_thread(self._logs.delete, job_id)
        await asyncio.to_thread(shutil.rmtree, self._blobs.folder(f"jobs/{job_id}"), ignore_errors=True)
        return await self._database.write(mark)

    async def delete_unused_uploads(self, user: str) -> None:
        workdirs = await self._database.read(lambda tx: tx.workdirs_in_use(user))
        await asyncio.to_thread(self._keep_only, f"users/{user}", workdirs, set())

    async def delete_replaced_files(self, job_id: int) -> None:
        """Each look at a running job's outputs stores the files that have changed once more."""
        chiefs, in_checkpoints = await self._database.read(
            lambda tx: (tx.chiefs_of(job_id), tx.digests_in_checkpoints(job_id))
        )
        folders = {chief.files_digest for chief in chiefs} - {""}
        await asyncio.to_thread(self._keep_only, f"jobs/{job_id}", folders, in_checkpoints)

    def _keep_only(self, parent: str, folders: set[str], others: set[str]) -> None:
        used = folders | others
        for digest in folders:
            with contextlib.suppress(ElastrainError):
                used.update(entry.digest for entry in self._blobs.entries(parent, digest))
        for path in self._blobs.folder(parent).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.name not in used and time.time() - path.stat().st_mtime > _UNCLAIMED_SECONDS:
                    path.unlink()
