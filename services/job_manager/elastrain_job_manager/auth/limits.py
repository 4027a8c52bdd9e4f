"""What one user may take of the job manager. Admins have no limits."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

from elastrain.base.errors import LimitError
from elastrain.base.units import format_size
from elastrain_job_manager.loops.expiry import Expiry
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.log_store import LogStore

_BURST_SECONDS = 10.0
_MAX_DELAY_SECONDS = 2.0
_RECOUNT_SECONDS = 30.0
_SUBMIT_SECONDS = 600.0  # a younger upload may be on its way to a job


class CallRate:
    """A caller that is too fast is slowed down, and refused only if many of its calls already wait."""

    def __init__(self, calls_per_second: float) -> None:
        self._calls_per_second = calls_per_second
        self._paid_until: dict[str, float] = {}

    def delay_for(self, user: str, now: float) -> float:
        paid_until = max(self._paid_until.get(user, 0.0), now - _BURST_SECONDS) + 1 / self._calls_per_second
        if paid_until - now > _MAX_DELAY_SECONDS:
            raise LimitError(
                f"{user} is over the limit of {self._calls_per_second:g} calls a second. Slow down."
            )
        self._paid_until[user] = paid_until
        return max(paid_until - now, 0.0)


class Storage:
    """A user's uploads, and their jobs' logs, checkpoints and outputs.

    At the limit, uploads and new jobs are refused. Running jobs go on storing, so that no work is lost, but
    their long logs grow no longer.
    """

    def __init__(self, database: Database, blobs: BlobStore, logs: LogStore, limit_bytes: int) -> None:
        self._database, self._blobs, self._logs = database, blobs, logs
        self._limit_bytes = limit_bytes
        self._used: dict[str, int] = {}
        self._counted_at: dict[str, float] = {}

    async def take(self, user: str, size_bytes: int) -> None:
        if not await self.has_room(user, size_bytes):
            # Uploads that were interrupted, or whose jobs have been cleaned, are nobody's loss.
            await self.forget_unused_uploads(user, time.time() - _SUBMIT_SECONDS)
        if not await self.has_room(user, size_bytes):
            await self.forget_unused_uploads(user, math.inf)  # or the refused upload would block the next
            await self.has_room(user, 0)
            raise LimitError(
                f"{user} stores {format_size(self._used[user])}, and this would pass the limit of "
                f"{format_size(self._limit_bytes)}. `elastrain clean ID` deletes an ended job's files."
            )

    async def has_room(self, user: str, size_bytes: int) -> bool:
        """If so, the bytes count as used."""
        is_near = self._used.get(user, 0) + size_bytes > self._limit_bytes
        if time.monotonic() - self._counted_at.get(user, -math.inf) >= (1 if is_near else _RECOUNT_SECONDS):
            self._counted_at[user] = time.monotonic()
            job_ids = await self._database.read(lambda tx: tx.ids_of_jobs_with_files(user))
            folders = [self._blobs.folder(f"users/{user}")]
            folders += [self._blobs.folder(f"jobs/{job_id}") for job_id in job_ids]
            self._used[user] = await asyncio.to_thread(_size, [*folders, *map(self._logs.folder, job_ids)])
        if has_room := self._used.setdefault(user, 0) + size_bytes <= self._limit_bytes:
            self._used[user] += size_bytes
        return has_room

    async def forget_unused_uploads(self, user: str, sent_before: float) -> None:
        await Expiry(self._database, self._blobs, self._logs).delete_unused_uploads(user, sent_before)
        self._counted_at.pop(user, None)


def _size(folders: Iterable[Path]) -> int:
    total = 0
    for folder in folders:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    total += file.stat().st_size
    return total
