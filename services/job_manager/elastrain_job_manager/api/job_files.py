"""The calls of JobService about logs and outputs."""

import asyncio
from collections.abc import AsyncIterator

from elastrain import job_spec
from elastrain.errors import ElastrainError, InvalidInputError, NotFoundError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.folder_pb2 import Folder
from elastrain.v1.job_pb2 import Job
from elastrain_job_manager import views
from elastrain_job_manager.access import Caller
from elastrain_job_manager.api import names
from elastrain_job_manager.exits import last_line
from elastrain_job_manager.expiry import Expiry
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.files.outputs import merge_outputs
from elastrain_job_manager.limits import Storage
from elastrain_job_manager.records import DATA_RANK, ENDED, JobRecord, State, WorkerState
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction, job_topic

_OUTPUTS_WAIT_SECONDS = 20


class JobFiles:
    def __init__(self, database: Database, blobs: BlobStore, logs: LogStore, storage: Storage) -> None:
        self._database, self._blobs, self._logs, self._storage = database, blobs, logs, storage

    async def ReadLog(self, request: pb.ReadLogRequest, caller: Caller) -> AsyncIterator[pb.ReadLogResponse]:
        numbers = [request.offset_bytes, request.tail_lines, request.tail_bytes, request.worker_rank]
        if min(*numbers, request.data_worker) < 0:
            raise InvalidInputError("No number in a request for a log can be negative.")
        job_id, offset = names.job_id(request.name), None
        worker_ids: list[int] = []
        while True:
            with self._database.watching(job_topic(job_id)) as changed:
                job = await self._database.read(lambda tx: _job_with_files(tx, job_id, caller))
                if not (worker_ids and _is_of_one_process(job, request)):  # ranks shift as others leave
                    worker_ids = await self._database.read(lambda tx: _writers(tx, tx.job(job_id), request))
                if offset is None:
                    offset = await asyncio.to_thread(self._first_offset, job_id, worker_ids, request)
                while (chunk := await asyncio.to_thread(self._logs.read, job_id, worker_ids, offset)).data:
                    yield pb.ReadLogResponse(
                        data=chunk.data, offset_bytes=offset, next_offset_bytes=chunk.next_offset
                    )
                    offset = chunk.next_offset
                is_gone = _is_of_one_process(job, request) and not job.worker(worker_ids[0])
                if job.state in ENDED or is_gone or not request.follow:
                    break
                await changed.wait()
        if not (request.worker_rank or request.data_worker):
            past_the_end = offset - self._logs.size(job_id, worker_ids)
            if rest := self._error_of_another_worker(job, worker_ids)[past_the_end:]:
                yield pb.ReadLogResponse(data=rest, offset_bytes=offset, next_offset_bytes=offset + len(rest))

    def _first_offset(self, job_id: int, worker_ids: list[int], request: pb.ReadLogRequest) -> int:
        offset = request.offset_bytes
        if request.HasField("tail_lines"):
            offset = self._logs.start_of_last_lines(job_id, worker_ids, request.tail_lines)
        if request.tail_bytes:
            offset = max(offset, self._logs.size(job_id, worker_ids) - request.tail_bytes)
        return offset

    def _error_of_another_worker(self, job: JobRecord, chief_ids: list[int]) -> bytes:
        """What made the job fail, unless the chief's own log ends with the same error."""
        if job.state != State.FAILED or not job.error_output.strip():
            return b""
        if last_line(job.error_output) in self._logs.last_words(job.id, chief_ids[-1]):
            return b""
        return f"\nelastrain: {job.reason} Its last output:\n{job.error_output}".encode()

    async def GetOutputs(self, request: pb.GetOutputsRequest, caller: Caller) -> Folder:
        job_id = names.job_id(request.name)
        job = await self._database.read(lambda tx: _job_with_files(tx, job_id, caller))
        if job.chief and job.chief.state == WorkerState.RUNNING:
            job = await self._collect_outputs(job_id)
        chiefs = await self._database.read(lambda tx: tx.chiefs_of(job_id))
        if job.state == State.SUCCEEDED and job.resumable:
            chiefs = chiefs[-1:]  # it got the earlier ones' files from its checkpoint
        digests = [chief.files_digest for chief in chiefs if chief.files_digest]
        return await asyncio.to_thread(
            merge_outputs, (self._blobs.entries(f"jobs/{job_id}", digest) for digest in digests)
        )

    async def GetCheckpoint(self, request: pb.GetCheckpointRequest, caller: Caller) -> pb.SavedCheckpoint:
        job_id = names.job_id(request.name)
        await self._database.read(lambda tx: _job_with_files(tx, job_id, caller))
        saved = await self._database.read(lambda tx: tx.checkpoints_of(job_id))
        return pb.SavedCheckpoint(manifest_digests=[each.manifest_digest for each in saved])

    async def _collect_outputs(self, job_id: int) -> JobRecord:
        def is_answered(job: JobRecord) -> bool:
            return job.chief is None or job.chief.outputs_stored == job.chief.outputs_asked

        def ask(tx: Transaction) -> None:
            with tx.changing(tx.job(job_id)) as job:
                if job.chief and is_answered(job):
                    job.chief.outputs_asked += 1

        await self._database.write(ask)
        job = await self._database.read_when(
            job_topic(job_id), lambda tx: tx.job(job_id), is_answered, _OUTPUTS_WAIT_SECONDS
        )
        if not is_answered(job) and job.chief and not job.chief.files_digest:
            raise ElastrainError(f"The node of job {job_id} is still sending its files. Try again shortly.")
        return job

    async def CleanJob(self, request: pb.CleanJobRequest, caller: Caller) -> Job:
        job = await self._database.read(lambda tx: tx.job(names.job_id(request.name)))
        caller.require_owner(job)
        expiry = Expiry(self._database, self._blobs, self._logs)
        job = await expiry.delete_files_of(job.id, f"{caller.name} deleted its files.")
        await expiry.delete_unused_uploads(job.user)
        self._storage.recount(job.user)
        return views.owners_job(job)


def _job_with_files(tx: Transaction, job_id: int, caller: Caller) -> JobRecord:
    job = tx.job(job_id)
    caller.require_owner(job)
    if job.files_expired:
        raise NotFoundError(
            f"The files of job {job_id} have been deleted. `elastrain events {job_id}` says when."
        )
    return job


def _is_of_one_process(job: JobRecord, request: pb.ReadLogRequest) -> bool:
    return bool(request.data_worker or (request.worker_rank and job_spec.is_live(job.spec)))


def _writers(tx: Transaction, job: JobRecord, request: pb.ReadLogRequest) -> list[int]:
    """A rank of a live job is that of the present, or else counts its added workers from the first."""
    rank = request.worker_rank
    if not _is_of_one_process(job, request):
        if rank >= job.spec.max_workers and not tx.workers_of(job.id, rank):
            raise NotFoundError(f"Job {job.id} has had no worker {rank}.")
        return [worker.id for worker in tx.workers_of(job.id, rank)]
    if not request.data_worker and rank < len(job.workers):
        return [views.public_job(job).workers[rank].id]
    number = request.data_worker or rank
    if number > len(past := tx.workers_of(job.id, DATA_RANK if request.data_worker else 1)):
        raise NotFoundError(
            f"Job {job.id} has had no {'data ' if request.data_worker else ''}worker {number}."
        )
    return [past[number - 1].id]
