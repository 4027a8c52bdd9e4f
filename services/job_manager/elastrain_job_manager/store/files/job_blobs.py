"""Keeps each job's blobs in step with the rows that name them."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable, Collection

from elastrain.base.errors import ElastrainError
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_job_manager.store import checkpoints
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction

_LOAN_SECONDS = 3600.0


class JobBlobs:
    def __init__(self, database: Database, blobs: BlobStore) -> None:
        self._database, self._blobs = database, blobs
        self._locks: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()
        self._lent_until: dict[int, dict[str, float]] = {}
        self._replaced_while_lent: dict[int, set[str]] = {}

    def read(self, job_id: int, digest: str) -> WorkerFiles:
        return self._blobs.listing(f"jobs/{job_id}", digest)

    def lend(self, job_id: int, digests: Collection[str]) -> None:
        """Someone is about to download these, so they outlast their replacement for a while."""
        now = time.monotonic()
        self._lent_until = {job: lent for job, lent in self._lent_until.items() if max(lent.values()) > now}
        if digests:
            self._lent_until.setdefault(job_id, {}).update(dict.fromkeys(digests, now + _LOAN_SECONDS))

    async def commit(
        self, job_id: int, digests: Collection[str], change: Callable[[Transaction], set[str]]
    ) -> None:
        """Makes a change that names `digests`, if all are stored. It returns the blobs that it replaced."""
        # Or one worker's change could delete a blob that another's has just been found to have.
        async with self._locks.setdefault(job_id, asyncio.Lock()):
            await asyncio.to_thread(self._blobs.require, f"jobs/{job_id}", digests)
            replaced = await self._database.write(change)
            if replaced := (replaced | self._replaced_while_lent.pop(job_id, set())) - set(digests):
                await self._delete_unless_needed(job_id, replaced)

    async def _delete_unless_needed(self, job_id: int, digests: set[str]) -> None:
        left, in_checkpoints = await self._database.read(
            lambda tx: (tx.workers_with_files(job_id), checkpoints.digests_of_job(tx, job_id))
        )
        listings = {
            digest for each in left for digest in (each.files_digest, each.late_files_digest) if digest
        }
        unneeded = digests - in_checkpoints - listings
        lent_until = self._lent_until.get(job_id, {})
        if lent := {digest for digest in unneeded if lent_until.get(digest, 0) > time.monotonic()}:
            self._replaced_while_lent[job_id] = lent

        def delete() -> None:
            with contextlib.suppress(ElastrainError):  # if a listing cannot be read, nothing is deleted
                listed = {entry.digest for each in listings for entry in self.read(job_id, each).entries}
                self._blobs.delete(f"jobs/{job_id}", unneeded - lent - listed)

        await asyncio.to_thread(delete)
