"""BlobService."""

import asyncio
from collections.abc import AsyncIterator

from elastrain.base.errors import ElastrainError, PermissionDeniedError, UnavailableError
from elastrain.v1 import blob_service_pb2 as pb
from elastrain_job_manager.api import names
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore, IncomingBlob
from elastrain_job_manager.store.files.disk_space import describe_failure
from elastrain_job_manager.store.transaction import Transaction


class BlobApi:
    def __init__(self, database: Database, blobs: BlobStore, storage: Storage) -> None:
        self._database = database
        self._blobs = blobs
        self._storage = storage

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, caller: Caller
    ) -> pb.FindMissingBlobsResponse:
        parent = await self._open(request.parent, caller, writing=True)
        if request.verify:
            await asyncio.to_thread(self._blobs.set_aside_if_damaged, parent, request.digests)
        missing = await asyncio.to_thread(self._blobs.renew, parent, request.digests)
        return pb.FindMissingBlobsResponse(digests=missing)

    async def WriteBlobs(
        self, requests: AsyncIterator[pb.WriteBlobsRequest], caller: Caller
    ) -> pb.WriteBlobsResponse:
        parent = ""
        incoming: IncomingBlob | None = None
        try:
            async for request in requests:
                parent = parent or await self._open(request.parent, caller, writing=True)
                if caller.kind is Kind.USER:
                    await self._storage.take(caller.name, len(request.chunk.data))
                incoming = incoming or self._blobs.incoming(parent, request.chunk.digest)
                await asyncio.to_thread(incoming.add, request.chunk.data, request.chunk.last)
                if request.chunk.last:
                    incoming.close()
                    incoming = None
            await asyncio.to_thread(self._blobs.sync, parent)
        except OSError as error:
            # A node or a worker has the only copy, and should go on trying until there is room.
            kind = ElastrainError if caller.kind in (Kind.USER, Kind.ADMIN) else UnavailableError
            raise kind(describe_failure("files", error, self._blobs.folder(""))) from None
        finally:
            if incoming:
                incoming.close()
        return pb.WriteBlobsResponse()

    async def ReadBlobs(
        self, request: pb.ReadBlobsRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadBlobsResponse]:
        parent = await self._open(request.parent, caller, writing=False)
        # Each reader checks the digest. Doing so here too pays only where the blob may then be sent again.
        is_a_download = caller.kind in (Kind.USER, Kind.ADMIN) and parent.startswith("jobs/")
        for digest in request.digests:
            chunks = self._blobs.chunks(parent, digest, verify=not is_a_download)
            while chunk := await asyncio.to_thread(next, chunks, None):
                yield chunk.put_into(pb.ReadBlobsResponse())

    async def _open(self, parent: str, caller: Caller, *, writing: bool) -> str:
        allowed = await self._database.read(lambda tx: _allowed_parent(tx, parent, caller, writing))
        if allowed is None:
            raise PermissionDeniedError(
                f"This token cannot {'write' if writing else 'read'} the files of {parent}."
            )
        return allowed


def _allowed_parent(tx: Transaction, parent: str, caller: Caller, writing: bool) -> str | None:
    """The parent in its one spelling, which is then safe as a path."""
    is_person = caller.kind in (Kind.USER, Kind.ADMIN)
    if parent.startswith("users/"):
        if is_person:
            return f"users/{caller.name}" if parent in ("users/me", f"users/{caller.name}") else None
        runs_their_job = caller.kind is Kind.NODE and any(
            parent == f"users/{job.user}" for job in tx.jobs_on(caller.name)
        )
        return parent if runs_their_job and not writing else None
    job = tx.job(names.job_id(parent))
    if is_person:
        allowed = caller.owns(job) and not writing
    else:
        own = [w for w in job.everyone if w.id == caller.worker_id or w.node == caller.name]
        allowed = any(runs.keeps_files(job, worker) or not writing for worker in own)
        allowed |= caller.kind is Kind.NODE and any(each["node"] == caller.name for each in job.awaited)
        if caller.kind is Kind.NODE and not (allowed or writing):
            allowed = any(_is_an_input(job, other) for other in tx.jobs_on(caller.name))
    return f"jobs/{job.id}" if allowed else None


def _is_an_input(job: JobRecord, of: JobRecord) -> bool:
    return any(str(job.id) in origin["job_ids"] for origin in of.provenance.get("inputs", {}).values())
