"""The files of jobs' inputs. A node fetches each once, and gives every worker hard links to them.

Each user has a cache of their own. A file with no second link is in no worker's use, and may be evicted.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from elastrain.base.blobs.listing import on_disk
from elastrain.base.blobs.transfer import Blobs, inside
from elastrain.base.errors import ElastrainError
from elastrain.base.home import private_folder
from elastrain.v1.folder_pb2 import Folder, FolderEntry
from elastrain_node_daemon.sandbox.removal import remove_folder

_UNUSED_SECONDS = 14 * 86400
_MOST_OF_THE_DISK = 0.25
_LEAST_FREE = 0.1
# Every cached file has this time. One that a job has written to, where nothing could stop it, has another.
_WRITTEN_AT_NS = 10**18


class InputCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._choosing_a_lock = threading.Lock()
        remove_folder(folder / "drafts")

    def lay_out(
        self,
        files_of_job: Mapping[str, Folder],
        user: str,
        root: Path,
        blobs_of: Callable[[str], Blobs],
        go_on: Callable[[], None],
    ) -> None:
        """Makes the new folder `root`. While it waits for another worker's fetch, it calls `go_on`."""
        cache = private_folder(private_folder(self._folder) / f"user-{user}")
        root.mkdir(0o700)
        root = root.resolve()
        everything = [entry for files in files_of_job.values() for entry in files.entries]
        for folder in sorted(_folders_of(everything)):
            (place := root / on_disk(folder)).mkdir(0o755)
            place.chmod(0o755)
        for job_id, files in files_of_job.items():
            if missing := _link_those_at_hand([each for each in files.entries if each.digest], cache, root):
                with self._alone_for(job_id, go_on):
                    if missing := _link_those_at_hand(missing, cache, root):
                        self._fetch(missing, blobs_of(job_id), cache, root)
        for entry in everything:  # last, so that nothing is written through one
            if entry.link_target:
                link = root / on_disk(entry.path)
                (inside(root, link.parent) / link.name).symlink_to(on_disk(entry.link_target))

    def _fetch(self, entries: Sequence[FolderEntry], blobs: Blobs, cache: Path, root: Path) -> None:
        wanted = {_key(entry): entry for entry in entries}
        self.evict(sum(entry.size_bytes for entry in wanted.values()))
        with tempfile.TemporaryDirectory(dir=private_folder(self._folder / "drafts")) as name:
            drafts = Path(name)
            blobs.unpack([FolderEntry(path=key, digest=each.digest) for key, each in wanted.items()], drafts)
            for key, entry in wanted.items():
                with (drafts / key).open("rb") as file:  # or a power cut could leave it empty, and trusted
                    os.fsync(file.fileno())
                (drafts / key).chmod(0o555 if entry.executable else 0o444)
                os.utime(drafts / key, ns=(time.time_ns(), _WRITTEN_AT_NS))
            for entry in entries:  # before they enter the cache, where they could be evicted
                _link(drafts / _key(entry), root / on_disk(entry.path))
            for key in wanted:
                (drafts / key).replace(cache / key)

    def evict(self, coming_bytes: int = 0) -> None:
        """The unused files that are old, and the oldest of the others until there is room."""
        unused = []
        for path in self._folder.glob("user-*/*"):
            with contextlib.suppress(FileNotFoundError):
                if (status := path.stat()).st_nlink == 1:
                    unused.append((status.st_atime, status.st_size, path))
        if not unused:
            return
        disk = shutil.disk_usage(self._folder)
        excess = max(
            sum(size for _, size, _ in unused) - _MOST_OF_THE_DISK * disk.total,
            coming_bytes + _LEAST_FREE * disk.total - disk.free,
        )
        for used_at, size, path in sorted(unused):
            if excess > 0 or used_at < time.time() - _UNUSED_SECONDS:
                path.unlink(missing_ok=True)
                excess -= size

    @contextlib.contextmanager
    def _alone_for(self, job_id: str, go_on: Callable[[], None]) -> Iterator[None]:
        """Five folds that start together fetch their data once."""
        with self._choosing_a_lock:
            lock = self._locks.setdefault(job_id, threading.Lock())
        while not lock.acquire(timeout=0.2):
            go_on()
        try:
            yield
        finally:
            lock.release()


def _folders_of(entries: Sequence[FolderEntry]) -> set[str]:
    folders: set[str] = set()
    for entry in entries:
        if {"", ".", ".."}.intersection(entry.path.split("/")):
            raise ElastrainError(f"Refused to write {entry.path}, which leads out of its folder.")
        path = entry.path.rpartition("/")[0] if entry.digest or entry.link_target else entry.path
        while path and path not in folders:
            folders.add(path)
            path = path.rpartition("/")[0]
    return folders


def _key(entry: FolderEntry) -> str:
    """Links to one file share its mode."""
    if not entry.digest.isalnum():
        raise ElastrainError(f"An input's file has the digest {entry.digest[:80]!r}.")
    return entry.digest + "-executable" * entry.executable


def _link_those_at_hand(entries: Sequence[FolderEntry], cache: Path, root: Path) -> list[FolderEntry]:
    """Returns the others. Paths are plain text here, since a Path costs more than the link does."""
    missing = []
    for entry in entries:
        try:
            status = os.stat(cached := f"{cache}/{_key(entry)}")
            if (status.st_size, status.st_mtime_ns) == (entry.size_bytes, _WRITTEN_AT_NS):
                os.utime(cached, ns=(time.time_ns(), _WRITTEN_AT_NS))
                _link(cached, f"{root}/{on_disk(entry.path)}")
                continue
        except FileNotFoundError:
            pass
        missing.append(entry)
    return missing


def _link(source: Path | str, place: Path | str) -> None:
    try:
        os.link(source, place)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.EPERM, errno.EXDEV, errno.EOPNOTSUPP):
            raise
        shutil.copy2(source, place)
