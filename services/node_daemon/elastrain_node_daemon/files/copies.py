"""Copies of a running job's files, which still change while they are being sent."""

import contextlib
import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elastrain.base.blobs.listing import Listing, Source, digest_of
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain_kit.job_folders import JobFolders, stamp_of

_TICK_NANOSECONDS = 10**8  # a file this young could change again without a new time


@dataclass(frozen=True)
class JobsFile:
    folders: JobFolders
    path: str
    account: int | None

    def open(self, mode: str) -> io.BufferedReader:
        file = self.folders.open(self.path)
        status = os.fstat(file.fileno())
        if self.account not in (None, status.st_uid) and not status.st_mode & stat.S_IROTH:  # a hard link
            file.close()
            raise PermissionError(errno.EACCES, "it is not a file of the job's own", self.path)
        return file


class Copy(NamedTuple):
    stamp: list[int]
    digest: str
    size_bytes: int
    is_sure: bool
    """Any later change gives the file another stamp."""


class Copies:
    def __init__(
        self, folders: JobFolders, account: int | None, scratch: Path, made: dict[str, Copy]
    ) -> None:
        self._folders, self._account, self._scratch = folders, account, scratch
        self.made = made
        self.sources: dict[str, Source] = {}

    def take(self, changes: Listing) -> list[FolderEntry]:
        entries = []
        for entry in changes.entries:
            if status := changes.files.get(entry.path):
                try:
                    copy = self._copy(entry.path, status)
                except FileNotFoundError:
                    continue
                entry.digest, entry.size_bytes = copy.digest, copy.size_bytes
            entries.append(entry)
        digests = {copy.digest for copy in self.made.values()}
        for digest in self.sources.keys() - digests:
            del self.sources[digest]
            (self._scratch / digest).unlink()
        return entries

    def lasting(self, entries: Sequence[FolderEntry]) -> dict[str, Copy]:
        """Those of these entries that need no new copy for as long as their stamps stay."""
        wanted = {(entry.path, entry.digest) for entry in entries}
        return {
            path: copy for path, copy in self.made.items() if copy.is_sure and (path, copy.digest) in wanted
        }

    def _copy(self, path: str, status: os.stat_result) -> Copy:
        if (known := self.made.get(path)) and known.stamp == stamp_of(status):
            return known
        is_sure, target = time.time_ns() - status.st_ctime_ns > _TICK_NANOSECONDS, self._scratch / "next"
        with JobsFile(self._folders, path, self._account).open("rb") as original, target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
        self.made[path] = made = Copy(stamp_of(status), digest_of(target), target.stat().st_size, is_sure)
        self.sources[made.digest] = target.replace(self._scratch / made.digest)
        return made


def open_for_writing(pids: Sequence[int]) -> set[tuple[int, int]]:
    """By device and inode, since the job may see its files under other paths."""
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add((descriptor.stat().st_dev, descriptor.stat().st_ino))
    return found
