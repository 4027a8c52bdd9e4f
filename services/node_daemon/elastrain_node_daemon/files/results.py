"""Stores what a worker has made or changed among its job's blobs, as it runs and once it has ended."""

import contextlib
import os
import stat
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from elastrain.base.blobs.listing import Listing, Source, digest_of, in_entry
from elastrain.base.blobs.transfer import Blobs
from elastrain.v1.folder_pb2 import Folder, FolderEntry
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_kit.job_folders import CHECKPOINT, OUTPUT, WORK, JobFolders, stamp_of
from elastrain_node_daemon.files.copies import Copies, Copy, JobsFile, open_for_writing

_TRIES_FOR_ONE_MOMENT = 20

# A file that stays open for writing is a log, and not a checkpoint that is half written.
_LOG_SECONDS, _LOG_BYTES, _LARGE_LOG_SECONDS = 5.0, 64 * 1024**2, 600.0


class Results:
    """`folder` is the worker's, and `shared` names the job's folders that it resumes from."""

    def __init__(
        self, folder: Path, folders: JobFolders, account: int | None, blobs: Blobs, shared: Sequence[str]
    ) -> None:
        self._folder, self._folders, self._account = folder, folders, account
        self._blobs, self._shared = blobs, shared
        self._stored: dict[str, Copy] = {}
        self._unconfirmed: tuple[list[FolderEntry], dict[str, Copy]] = [], {}
        self._open_since: dict[tuple[int, int], float] = {}

    def remember_given(self, entries: Sequence[FolderEntry]) -> None:
        (self._folder / "given").write_bytes(Folder(entries=entries).SerializeToString())

    def exist(self) -> bool:
        return bool(self._changes().entries)

    def were_stored_before(self) -> bool:
        """Then even empty folders are news."""
        return any((self._folder / name).exists() for name in ("given", "saved"))

    def store_all(self) -> tuple[str, list[str]]:
        """Once its processes are gone. Returns their digest, and the files that could not be listed."""
        changes = self._changes()
        if changes.unreadable or any(not status.st_mode & stat.S_IRUSR for status in changes.files.values()):
            self._run_on_its_folders("chmod", "-R", "u+rX")
            changes = self._changes()
        sources: dict[str, Source] = {}
        for entry in changes.entries:
            if entry.path in changes.files:
                source = JobsFile(self._folders, entry.path, self._account)
                entry.digest = digest_of(source)
                sources[entry.digest] = source
        return self._send(changes.entries, sources), self._files_in(list(changes.unreadable))

    def has_checkpoint(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self._folders.checkpoint) as found:
            return any(found)
        return False

    def store_so_far(self, pids: Sequence[int], *, only_if_saved: bool) -> str:
        """Returns their digest, or nothing if the job has saved nothing new and `only_if_saved`."""
        changes = self._changes(self._shared)
        stamps = {path: stamp_of(status) for path, status in changes.files.items()}
        if only_if_saved and all(
            path in self._stored and self._stored[path].stamp == stamps[path] for path in stamps
        ):
            return ""
        before = self._listed("saved") or self._listed("given")
        with tempfile.TemporaryDirectory(prefix="copies-", dir=self._folder) as scratch:
            copies = Copies(self._folders, self._account, Path(scratch), dict(self._stored))
            saved = self._one_moment(pids, copies)
            if not any(entry.digest for entry in saved):  # the job is in the middle of saving
                saved = before
            if only_if_saved and saved == before:
                self._stored |= copies.lasting(saved)
                return ""
            others = [name for name in (WORK, OUTPUT) if name not in self._shared]
            entries = [*saved, *copies.take(self._changes(others))]
            self._stored = {}  # so that after a failure, nothing is taken to be stored
            self._unconfirmed = saved, copies.lasting(entries)
            return self._send(entries, copies.sources)

    def count_as_stored(self) -> bool:
        """The job manager has taken what `store_so_far` returned. True if the job can resume from that."""
        saved, self._stored = self._unconfirmed
        (self._folder / ".saved").write_bytes(Folder(entries=saved).SerializeToString())
        (self._folder / ".saved").replace(self._folder / "saved")
        return bool(saved)

    def _one_moment(self, pids: Sequence[int], copies: Copies) -> list[FolderEntry]:
        """The shared folders as they were at a moment when nothing in them was half written, if one comes."""
        changes = self._changes(self._shared)
        for _ in range(_TRIES_FOR_ONE_MOMENT):
            being_written, logs = self._open_files(pids, changes)
            if being_written:
                break
            entries, copied = copies.take(changes), changes
            being_written, logs = self._open_files(pids, changes)
            changes = self._changes(self._shared)
            if not being_written and _stamps(changes, logs) == _stamps(copied, logs):
                return entries
        return []

    def _open_files(self, pids: Sequence[int], changes: Listing) -> tuple[set[str], set[str]]:
        """Those that are open for writing: the ones that are not whole yet, and the logs."""
        now = time.monotonic()
        self._open_since = {file: self._open_since.get(file, now) for file in open_for_writing(pids)}
        being_written, logs = set[str](), set[str]()
        for path, status in changes.files.items():
            if since := self._open_since.get((status.st_dev, status.st_ino)):
                patience = _LOG_SECONDS if status.st_size < _LOG_BYTES else _LARGE_LOG_SECONDS
                (being_written if now - since < patience else logs).add(path)
        return being_written, logs

    def _changes(self, folders: Sequence[str] = (WORK, OUTPUT, CHECKPOINT)) -> Listing:
        return self._folders.changes(folders)

    def _listed(self, name: str) -> list[FolderEntry]:
        path = self._folder / name
        return list(Folder.FromString(path.read_bytes()).entries) if path.exists() else []

    def _send(self, entries: Sequence[FolderEntry], sources: dict[str, Source]) -> str:
        given = {(entry.path, entry.digest, entry.link_target) for entry in self._listed("given")}
        inherited = [
            i for i, each in enumerate(entries) if (each.path, each.digest, each.link_target) in given
        ]
        content = WorkerFiles(entries=entries, inherited=inherited).SerializeToString()
        self._blobs.send(sources | {digest_of(content): content})
        return digest_of(content)

    def _files_in(self, unreadable: Sequence[str]) -> list[str]:
        """`find` gets below paths that are too long to open."""
        if not unreadable:
            return []
        found = self._run_on_its_folders("find", after=["-type", "f", "-print0"]).split(b"\0")
        paths = [in_entry(os.fsdecode(path)) for path in found if path]
        return [path for path in paths if any(f"{path}/".startswith(f"{top}/") for top in unreadable)]

    def _run_on_its_folders(self, *command: str, after: Sequence[str] = ()) -> bytes:
        root = self._folders.root
        names = [name for name in (WORK, OUTPUT, CHECKPOINT) if not (root / name).is_symlink()]
        if not names:
            return b""
        return subprocess.run(
            [*command, *names, *after], cwd=root, user=self._account, capture_output=True, check=False
        ).stdout


def _stamps(changes: Listing, except_for: set[str]) -> dict[str, list[int]]:
    return {path: stamp_of(status) for path, status in changes.files.items() if path not in except_for}
