"""Stored files as the bytes of a download. They are passed on as they are read, and never held whole."""

import hashlib
import tarfile
from collections.abc import AsyncIterator, Sequence

from elastrain.base.blobs.listing import on_disk
from elastrain.base.blobs.transfer import mode_of
from elastrain.base.errors import ElastrainError
from elastrain.v1.blob_service_pb2 import ReadBlobsResponse
from elastrain.v1.folder_pb2 import FolderEntry

Replies = AsyncIterator[ReadBlobsResponse]


async def next_blob(replies: Replies, digest: str) -> AsyncIterator[bytes]:
    """A browser checks no digest, so a damaged blob must not reach its end."""
    hasher = hashlib.sha256()
    async for reply in replies:
        hasher.update(data := reply.chunk.data)
        if reply.chunk.last and hasher.hexdigest() != digest:
            raise ElastrainError(f"The stored file {digest[:12]} is damaged.")
        yield data
        if reply.chunk.last:
            return


async def as_tar(
    replies: Replies, entries: Sequence[FolderEntry], root: str, mtime: int
) -> AsyncIterator[bytes]:
    """`replies` hold the entries' blobs, in their order."""
    for entry in entries:
        member = tarfile.TarInfo(f"{root}/{on_disk(entry.path)}")
        member.mode, member.mtime = mode_of(entry), mtime
        if entry.digest:
            member.size = entry.size_bytes
        else:
            member.type = tarfile.SYMTYPE if entry.link_target else tarfile.DIRTYPE
            member.linkname = on_disk(entry.link_target)
        yield member.tobuf()
        if entry.digest:
            size = 0
            async for data in next_blob(replies, entry.digest):
                size += len(data)
                yield data
            if size != member.size:
                raise ElastrainError(f"The upload gives a wrong size for {entry.path[:200]}.")
            yield bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
