"""Blobs on disk, in one folder for each user and each job."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import Chunk, chunks_of
from elastrain.base.errors import InvalidInputError, NotFoundError
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain.v1.node_service_pb2 import WorkerFiles
from elastrain_job_manager.store.files.disk_space import require_room

_DIGEST = re.compile(r"[0-9a-f]{64}")
_MAX_FOLDER_BYTES = 64 * 1024 * 1024
_READ_BYTES = 512 * 1024
"""With 1 MiB, malloc hands the copies of each message back to the kernel, and faults them in again."""


class BlobStore:
    """A `parent` is "users/NAME" or "jobs/ID", and has been checked by the caller."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._incoming = root / "drafts"
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._incoming.mkdir(parents=True)

    def path(self, parent: str, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise InvalidInputError(f'"{digest[:80]}" is not a SHA-256 in lower-case hex.')
        return self._root / parent / digest

    def missing(self, parent: str, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if not self.path(parent, digest).exists()]

    def renew(self, parent: str, digests: Iterable[str]) -> list[str]:
        """Returns the missing ones. The others are about to be used again, so their age starts anew."""
        missing = []
        for digest in digests:
            try:
                os.utime(self.path(parent, digest))
            except FileNotFoundError:
                missing.append(digest)
        return missing

    def folder(self, parent: str) -> Path:
        return self._root / parent

    def require(self, parent: str, digests: Iterable[str]) -> None:
        for digest in self.missing(parent, digests):
            raise NotFoundError(f"The file {digest[:12]} is not stored.")

    def delete(self, parent: str, digests: Iterable[str]) -> None:
        for digest in digests:
            self.path(parent, digest).unlink(missing_ok=True)

    def chunks(self, parent: str, digest: str, *, verify: bool) -> Iterator[Chunk]:
        """With `verify`, a blob that turns out to be damaged is set aside, so that it can be sent again."""
        self.require(parent, [digest])
        path, hasher = self.path(parent, digest), hashlib.sha256()
        with path.open("rb") as file:
            for chunk in chunks_of(digest, file, _READ_BYTES):
                if verify:
                    hasher.update(chunk.data)
                    if chunk.last and hasher.hexdigest() != digest:
                        path.replace(path.with_suffix(".damaged"))
                yield chunk

    def set_aside_if_damaged(self, parent: str, digests: Iterable[str]) -> None:
        for digest in set(digests):
            with contextlib.suppress(FileNotFoundError):
                if digest_of(path := self.path(parent, digest)) != digest:
                    path.replace(path.with_suffix(".damaged"))

    def entries(self, parent: str, digest: str) -> Sequence[FolderEntry]:
        return self.listing(parent, digest).entries

    def listing(self, parent: str, digest: str) -> WorkerFiles:
        self.require(parent, [digest])
        try:
            if self.path(parent, digest).stat().st_size <= _MAX_FOLDER_BYTES:
                files = WorkerFiles.FromString(self.path(parent, digest).read_bytes())
                if all(0 <= index < len(files.entries) for index in files.inherited):
                    return files
        except DecodeError:
            pass
        raise InvalidInputError(f"The blob {digest[:12]} is not a Folder.")

    def incoming(self, parent: str, digest: str) -> "IncomingBlob":
        return IncomingBlob(self.path(parent, digest), self._incoming)

    def sync(self, parent: str) -> None:
        """Make the names of finished blobs durable."""
        for folder in (self._root / parent, (self._root / parent).parent, self._root):
            if folder.exists():
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


class IncomingBlob:
    """A blob that is arriving. It gets its name only once it is whole and matches that name."""

    def __init__(self, target: Path, folder: Path) -> None:
        self._target = target
        self._hasher = hashlib.sha256()
        descriptor, self._name = tempfile.mkstemp(dir=folder)
        self._file = os.fdopen(descriptor, "wb")

    def add(self, data: bytes, last: bool) -> None:
        require_room(Path(self._name), len(data))
        self._hasher.update(data)
        self._file.write(data)
        if last:
            if self._hasher.hexdigest() != self._target.name:
                raise InvalidInputError("A file changed while it was being sent. Try again.")
            self._file.flush()
            os.fsync(self._file.fileno())
            self._target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._name, self._target)

    def close(self) -> None:
        Path(self._name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # on a full disk, closing tries to write once more
            self._file.close()
