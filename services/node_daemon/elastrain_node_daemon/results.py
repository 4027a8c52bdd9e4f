"""Stores what a chief has made or changed among its job's blobs."""

import errno
import io
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from elastrain.files.job_folders import CHECKPOINT, JobFolders
from elastrain.files.listing import Source, digest_of
from elastrain.files.transfer import Blobs
from elastrain.v1.folder_pb2 import Folder
from elastrain_node_daemon.accounts import with_rights_of


@dataclass(frozen=True)
class _JobsFile:
    """The job may have swapped it for a link or a pipe since it was listed."""

    path: Path
    account: int | None

    def open(self, mode: str) -> io.BufferedReader:
        with with_rights_of(self.account):
            file = os.fdopen(os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or self.account not in (None, status.st_uid):
            file.close()
            raise PermissionError(errno.EACCES, "it is not a file of the job's own", str(self.path))
        return file


def has_no_results(folders: JobFolders, account: int | None) -> bool:
    with with_rights_of(account):
        return not folders.changes().entries


def store_results(folders: JobFolders, account: int | None, blobs: Blobs, copies: Path | None = None) -> str:
    """Returns the Folder's digest. A running job's files are sent from `copies`, since they still change."""
    with with_rights_of(account):
        changes = folders.changes()
    folder, sources = Folder(), dict[str, Source]()
    for number, entry in enumerate(changes.entries):
        if copies and entry.path.split("/")[0] == CHECKPOINT:
            continue
        if entry.path in changes.files:
            source: Source = _JobsFile(folders.root / entry.path, account)
            if copies:
                try:
                    source = _copy(_JobsFile(folders.root / entry.path, account), copies / str(number))
                except FileNotFoundError:
                    continue
                entry.size_bytes = source.stat().st_size
            entry.digest = digest_of(source)
            sources[entry.digest] = source
        folder.entries.append(entry)
    content = folder.SerializeToString()
    blobs.send(sources | {digest_of(content): content})
    return digest_of(content)


def _copy(source: _JobsFile, target: Path) -> Path:
    with source.open("rb") as original, target.open("wb") as copy:
        shutil.copyfileobj(original, copy)
    return target
