"""A worker's three folders, and what the job has changed in them."""

import contextlib
import errno
import io
import json
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from elastrain.base.blobs.listing import Listing, list_folder, on_disk
from elastrain.v1.folder_pb2 import FolderEntry

WORK, OUTPUT, CHECKPOINT = "work", "output", "checkpoint"

METRICS_FILE = "metrics.jsonl"
_ALL = (WORK, OUTPUT, CHECKPOINT)
_MAX_STAMPS_BYTES = 256 * 1024**2


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def under(folder: str, entries: Iterable[FolderEntry]) -> list[FolderEntry]:
    """The entries inside one of the three folders, relative to it."""
    inside = []
    for entry in entries:
        if entry.path.startswith(folder + "/"):
            inside.append(FolderEntry())
            inside[-1].CopyFrom(entry)
            inside[-1].path = entry.path.removeprefix(folder + "/")
    return inside


class JobFolders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.work = root / WORK
        self.output = root / OUTPUT
        self.checkpoint = root / CHECKPOINT
        self._uploaded = root / "uploaded.json"

    def remember_upload(self) -> None:
        """Called once the working directory is unpacked: what differs from now on is the job's doing."""
        listing = self._list()
        stamps: dict[str, list[int]] = {entry.path: [] for entry in listing.entries}
        for path, status in listing.files.items():
            # File times tick in milliseconds, so a rewrite right after unpacking could keep its stamp.
            os.utime(self.root / on_disk(path), ns=(status.st_atime_ns, status.st_mtime_ns - 2 * 10**9))
            stamps[path] = stamp_of((self.root / on_disk(path)).stat())
        self._uploaded.write_text(json.dumps(stamps))

    @property
    def was_wiped(self) -> bool:
        """The job has deleted what lay beside its three folders."""
        return not os.path.lexists(self._uploaded)

    def changes(self, folders: Collection[str] = _ALL) -> Listing:
        uploaded = {}
        if WORK in folders and not self.was_wiped:
            with self.open(self._uploaded.name) as file:
                uploaded = json.loads(file.read(_MAX_STAMPS_BYTES) or b"{}")
        listing = self._list(folders)
        listing.files = {
            path: status for path, status in listing.files.items() if uploaded.get(path) != stamp_of(status)
        }
        listing.entries = [
            entry
            for entry in listing.entries
            if entry.path in listing.files
            or (entry.path not in uploaded and entry.path not in _ALL and self._holds(entry.path))
        ]
        return listing

    def open(self, path: str) -> io.BufferedReader:
        """A regular file, by an entry's path. The daemon can read much that the job cannot, and a running job
        can swap any part of the path for a link or a pipe. So no link is followed, at any level."""
        with self._pinned(path) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise PermissionError(errno.EACCES, "it is not a regular file", path)
            return open(f"/proc/self/fd/{descriptor}", "rb")

    def discard(self, path: str) -> None:
        """Before the job has started."""
        if (file := self.root / on_disk(path)).parent.resolve().is_relative_to(self.root.resolve()):
            file.unlink(missing_ok=True)

    def _holds(self, path: str) -> bool:
        """False for a name that was listed through a link which the job swapped in meanwhile."""
        try:
            with self._pinned(path):
                return True
        except OSError:
            return False

    @contextlib.contextmanager
    def _pinned(self, path: str) -> Iterator[int]:
        expected = self.root.parent.resolve() / self.root.name / on_disk(path)
        descriptor = os.open(expected, os.O_PATH | os.O_NOFOLLOW)
        try:
            if os.readlink(f"/proc/self/fd/{descriptor}") not in (str(expected), f"{expected} (deleted)"):
                raise PermissionError(errno.EACCES, "it lies behind a link", path)
            yield descriptor
        finally:
            os.close(descriptor)

    def _list(self, folders: Collection[str] = _ALL) -> Listing:
        def skip(path: str, is_folder: bool) -> bool:
            return path.split("/")[0] not in folders or path.endswith("/__pycache__")

        return list_folder(self.root, skip)
