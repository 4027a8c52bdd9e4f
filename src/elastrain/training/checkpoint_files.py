"""The files that the chief has made or changed, as part of a checkpoint."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import psutil

from elastrain.files.job_folders import JobFolders, stamp_of
from elastrain.files.listing import digest_of
from elastrain.files.transfer import Blobs
from elastrain.v1.folder_pb2 import FolderEntry

_FIELDS = ("path", "digest", "size_bytes", "executable", "link_target")


class CheckpointFiles:
    def __init__(self, folders: JobFolders) -> None:
        self._folders = folders
        self._staging = folders.root / "staging"
        self._known: dict[str, tuple[list[int], str]] = {}  # path -> its stamp and digest when last seen

    def capture(self) -> tuple[list[dict[str, Any]], dict[str, Path]]:
        """The entries, and copies of the files that changed since the last capture, by digest."""
        self._staging.mkdir(exist_ok=True)
        changes = self._folders.changes()
        entries, known = [], {}
        copies: dict[str, Path] = {}
        for entry in changes.entries:
            if entry.path in changes.files:
                stamp = stamp_of(changes.files[entry.path])
                known_stamp, entry.digest = self._known.get(entry.path, ([], ""))
                if stamp != known_stamp:
                    # Training goes on while the copy is sent, and may write the file again.
                    descriptor, name = tempfile.mkstemp(dir=self._staging)
                    os.close(descriptor)
                    try:
                        shutil.copyfile(self._folders.root / entry.path, name)
                    except (FileNotFoundError, PermissionError):
                        continue
                    entry.digest = digest_of(Path(name))
                    if copies.setdefault(entry.digest, Path(name)) != Path(name):
                        os.unlink(name)
                known[entry.path] = stamp, entry.digest
            entries.append({name: getattr(entry, name) for name in _FIELDS})
        self._known = known
        return entries, copies

    def restore(self, entries: list[dict[str, Any]], blobs: Blobs) -> None:
        root = self._folders.root
        wanted = [FolderEntry(**entry) for entry in entries]
        differing = [e for e in wanted if e.digest and (root / e.path).is_file() and not self._has(e)]
        blobs.unpack([entry for entry in wanted if not os.path.lexists(root / entry.path)], root)
        # The script may have these open already, so they are rewritten in place and its handles moved on.
        with tempfile.TemporaryDirectory(dir=root) as fetched:
            blobs.unpack(differing, Path(fetched))
            for entry in differing:
                shutil.copyfile(Path(fetched, entry.path), root / entry.path)
        rewritten = {str((root / entry.path).resolve()) for entry in differing}
        for handle in psutil.Process().open_files() if rewritten else []:
            if handle.path in rewritten and handle.mode != "r":
                with contextlib.suppress(OSError):
                    os.lseek(handle.fd, 0, os.SEEK_END)

    def _has(self, entry: FolderEntry) -> bool:
        return digest_of(self._folders.root / entry.path) == entry.digest
