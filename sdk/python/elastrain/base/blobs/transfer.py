"""Sending blobs to the job manager, and making folders from them."""

import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from elastrain.base.blobs.listing import PERMISSIONS, Source, on_disk
from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import blob_service_pb2 as pb
from elastrain.v1.blob_service_pb2_grpc import BlobServiceStub
from elastrain.v1.folder_pb2 import Folder, FolderEntry

CHUNK_BYTES = 1024 * 1024

M = TypeVar("M", pb.WriteBlobsRequest, pb.ReadBlobsResponse)


class CorruptBlobError(ElastrainError):
    pass


class Chunk(NamedTuple):
    """Not the API's message, which copies its bytes each time that they are read or put into another."""

    digest: str
    data: bytes
    last: bool

    def put_into(self, message: M) -> M:
        message.chunk.digest, message.chunk.data, message.chunk.last = self
        return message


class Blobs:
    """The blobs of one parent: `users/NAME` or `jobs/ID`. Every method is safe to repeat."""

    def __init__(
        self,
        connection: Connection,
        parent: str,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """`on_progress` is told how many bytes of how many have been sent or unpacked."""
        self._on_progress = on_progress
        self._stub = BlobServiceStub(connection.channel)
        self._parent = parent

    def send(self, sources: Mapping[str, Source]) -> None:
        """Send those that the job manager does not have yet."""
        request = pb.FindMissingBlobsRequest(parent=self._parent, digests=list(sources))
        missing = self._stub.FindMissingBlobs(request).digests
        failures: list[OSError] = []

        def requests() -> Iterator[pb.WriteBlobsRequest]:
            try:
                total = sum(
                    source.stat().st_size for each in missing if isinstance(source := sources[each], Path)
                )
                chunks = (chunk for digest in missing for chunk in _chunks(digest, sources[digest]))
                for chunk in self._counted(chunks, total):
                    yield chunk.put_into(pb.WriteBlobsRequest(parent=self._parent))
            except OSError as error:  # gRPC would log it with a traceback, and report a cancelled call
                failures.append(error)

        if missing:
            self._stub.WriteBlobs(requests())
        if failures:
            raise ElastrainError(f"{failures[0].filename}: {failures[0].strerror}.")

    def read(self, digest: str) -> bytes:
        content = io.BytesIO()
        _copy_blob(digest, self._stream([digest]), content)
        return content.getvalue()

    def verify(self, digest: str) -> None:
        with open(os.devnull, "wb") as nowhere:
            _copy_blob(digest, self._stream([digest]), nowhere)

    def read_folder(self, digest: str) -> Sequence[FolderEntry]:
        return Folder.FromString(self.read(digest)).entries if digest else []

    def unpack(self, entries: Sequence[FolderEntry], root: Path) -> None:
        """Write `entries` under `root`, and never outside it. What is in their way is replaced."""
        root.mkdir(parents=True, exist_ok=True)
        root = root.resolve()
        files: dict[str, list[FolderEntry]] = {}
        for entry in entries:
            if entry.digest:
                files.setdefault(entry.digest, []).append(entry)
            elif not entry.link_target:
                inside(root, root / on_disk(entry.path)).mkdir(mode_of(entry), parents=True, exist_ok=True)
        chunks = self._counted(self._stream(files), sum(copies[0].size_bytes for copies in files.values()))
        for digest, (first, *others) in files.items():
            with _created(root, first) as original:
                _copy_blob(digest, chunks, original)
                for entry in others:
                    original.seek(0)
                    with _created(root, entry) as copy:
                        shutil.copyfileobj(original, copy)
        for entry in entries:
            if entry.link_target:
                link, target = _cleared(root, entry), on_disk(entry.link_target)
                # A job gets back whichever links it made. An upload's must not lead a daemon astray.
                if not self._parent.startswith("jobs/"):
                    # Once normalised it has `..` only at its start, so no later link changes where it leads.
                    target = os.path.normpath(target)
                    inside(root, link.parent / target)
                link.symlink_to(target)

    def _counted(self, chunks: Iterator[Chunk], total_bytes: int) -> Iterator[Chunk]:
        done_bytes = 0
        for chunk in chunks:
            done_bytes += len(chunk.data)
            self._on_progress(min(done_bytes, total_bytes), total_bytes)
            yield chunk

    def _stream(self, digests: Iterable[str]) -> Iterator[Chunk]:
        for reply in self._stub.ReadBlobs(pb.ReadBlobsRequest(parent=self._parent, digests=list(digests))):
            yield Chunk(reply.chunk.digest, reply.chunk.data, reply.chunk.last)


def _chunks(digest: str, source: Source) -> Iterator[Chunk]:
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        yield from chunks_of(digest, file)


def chunks_of(digest: str, file: BinaryIO, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    while len(data := file.read(size)) == size:
        yield Chunk(digest, data, last=False)
    yield Chunk(digest, data, last=True)


def _copy_blob(digest: str, chunks: Iterator[Chunk], file: BinaryIO) -> None:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk.data)
        file.write(chunk.data)
        if chunk.last:
            break
    if hasher.hexdigest() != digest:
        raise CorruptBlobError(f"The stored file {digest[:12]} is damaged.")


def mode_of(entry: FolderEntry) -> int:
    """To create it with, so the umask still applies. Its owner can always read it, and fill a folder."""
    if not entry.HasField("mode"):
        return 0o666 if entry.digest and not entry.executable else 0o777
    return entry.mode & PERMISSIONS | (0o400 if entry.digest else 0o700)


def inside(root: Path, path: Path) -> Path:
    """Where `path` really is. `root` must be resolved."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise ElastrainError(f"Refused to write {path}, which leads out of {root}.")
    return real


def _created(root: Path, entry: FolderEntry) -> BinaryIO:
    """It has its mode from the start, so that nobody else can open a private file while it is written."""
    return open(_cleared(root, entry), "x+b", opener=lambda path, flags: os.open(path, flags, mode_of(entry)))


def _cleared(root: Path, entry: FolderEntry) -> Path:
    """The place for a file or link, with its folders made and anything that was there removed."""
    path = root / on_disk(entry.path)
    folder = inside(root, path.parent)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / path.name).unlink(missing_ok=True)
    return folder / path.name
