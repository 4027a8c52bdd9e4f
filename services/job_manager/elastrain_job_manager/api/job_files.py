"""The calls of JobService about logs and outputs."""

import asyncio
import functools
from collections.abc import AsyncIterator

from elastrain.base import job_spec
from elastrain.base.errors import ConflictError, ElastrainError, InvalidInputError, NotFoundError
from elastrain.base.units import count_of
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.folder_pb2 import Folder
from elastrain.v1.job_pb2 import Job
from elastrain_job_manager.api import names
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import runs, views
from elastrain_job_manager.domain.exits import last_line
from elastrain_job_manager.domain.records import DATA_RANK, ENDED, JobRecord, State, WorkerRecord, WorkerState
from elastrain_job_manager.loops.expiry import Expiry
from elastrain_job_manager.store import checkpoints
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.files.outputs import outputs_of
from elastrain_job_manager.store.topics import job_topic
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.carried import combined
from elastrain_kit.job_folders import CHECKPOINT, under

_OUTPUTS_WAIT_SECONDS = 20


class JobFiles:
    def __init__(
        self, database: Database, blobs: BlobStore, job_blobs: JobBlobs, logs: LogStore, storage: Storage
    ) -> None:
        self._database, self._blobs, self._logs, self._storage = database, blobs, logs, storage
        self._job_blobs = job_blobs

    async def ReadLog(self, request: pb.ReadLogRequest, caller: Caller) -> AsyncIterator[pb.ReadLogResponse]:
        numbers = [request.offset_bytes, request.tail_lines, request.tail_bytes, request.worker_rank]
        if min(*numbers, request.data_worker, request.run) < 0:
            raise InvalidInputError("No number in a request for a log can be negative.")
        job_id, offset = names.job_id(request.name), None
        writers: list[WorkerRecord] = []
        while True:
            with self._database.watching(job_topic(job_id)) as changed:
                job = await self._database.read(lambda tx: _job_with_files(tx, job_id, caller))
                if not (writers and _is_of_one_process(job, request)):  # ranks shift as others leave
                    writers = await self._database.read(lambda tx: _writers(tx, tx.job(job_id), request))
                worker_ids = [worker.id for worker in writers]
                if offset is None:
                    offset = await asyncio.to_thread(self._first_offset, job_id, worker_ids, request)
                headings = self._headings(job_id, writers)
                while (chunk := await asyncio.to_thread(self._logs.read, job_id, worker_ids, offset)).data:
                    yield pb.ReadLogResponse(
                        data=headings.get(offset, b"") + chunk.data,
                        offset_bytes=offset,
                        next_offset_bytes=chunk.next_offset,
                    )
                    offset = chunk.next_offset
                is_gone = _is_of_one_process(job, request) and not job.worker(worker_ids[0])
                if job.state in ENDED or is_gone or 0 < request.run < job.run or not request.follow:
                    break
                await changed.wait()
        if not (request.worker_rank or request.data_worker) and request.run in (0, job.run):
            past_the_end = offset - self._logs.size(job_id, worker_ids)
            if rest := self._error_of_another_worker(job, worker_ids)[past_the_end:]:
                yield pb.ReadLogResponse(data=rest, offset_bytes=offset, next_offset_bytes=offset + len(rest))

    def _headings(self, job_id: int, writers: list[WorkerRecord]) -> dict[int, bytes]:
        """By the offset at which each later run begins. They take no offsets themselves."""
        return {
            self._logs.size(job_id, [each.id for each in writers[:index]]): (
                f"\nelastrain: Run {worker.run} starts here, from the top.\n".encode()
            )
            for index, worker in enumerate(writers)
            if index and worker.run != writers[index - 1].run
        }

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
        if chief_ids and last_line(job.error_output) in self._logs.last_words(job.id, chief_ids[-1]):
            return b""
        return f"\nelastrain: {job.reason} Its last output:\n{job.error_output}".encode()

    async def GetOutputs(self, request: pb.GetOutputsRequest, caller: Caller) -> Folder:
        job, left = await self._files_left(names.job_id(request.name), request.run, caller)
        read = functools.partial(self._job_blobs.read, job.id)
        folder = await asyncio.to_thread(outputs_of, job, left, read, request.run)
        if job.state not in ENDED:
            self._job_blobs.lend(job.id, [entry.digest for entry in folder.entries])
        return folder

    async def GetCheckpoint(self, request: pb.GetCheckpointRequest, caller: Caller) -> pb.SavedCheckpoint:
        job, left = await self._files_left(names.job_id(request.name), request.run, caller)
        for run in [request.run] if request.run else range(job.run, 0, -1):
            last = runs.last_generation([each for each in left if each.run == run and each.files_digest])
            listings = [await asyncio.to_thread(self._job_blobs.read, job.id, w.files_digest) for w in last]
            files = under(CHECKPOINT, combined(listings, [CHECKPOINT]))
            saved = await self._database.read(functools.partial(checkpoints.of_run, job_id=job.id, run=run))
            if files or saved:
                if job.state not in ENDED:
                    digests = await self._database.read(lambda tx: checkpoints.digests_of_job(tx, job.id))
                    self._job_blobs.lend(job.id, digests)
                return pb.SavedCheckpoint(
                    files=Folder(entries=files),
                    manifest_digests=[each.manifest_digest for each in saved],
                    step=saved[0].step if saved else 0,
                )
        return pb.SavedCheckpoint()

    async def _files_left(
        self, job_id: int, run: int, caller: Caller
    ) -> tuple[JobRecord, list[WorkerRecord]]:
        job = await self._database.read(lambda tx: _job_with_files(tx, job_id, caller))
        _require_run(job, run)
        if run in (0, job.run) and _running_programs(job):
            await self._collect_outputs(job_id)
        elif run in (0, job.run) and job.state not in ENDED:
            for each in job.awaited:
                if each["unsent"]:
                    raise ConflictError(f"The files of job {job_id} wait on {each['node']}. {each['unsent']}")
        return await self._database.read(lambda tx: (tx.job(job_id), tx.workers_with_files(job_id)))

    async def _collect_outputs(self, job_id: int) -> None:
        def silent(job: JobRecord) -> list[WorkerRecord]:
            return [each for each in _running_programs(job) if each.outputs_stored < each.outputs_asked]

        def ask(tx: Transaction) -> None:
            with tx.changing(tx.job(job_id)) as job:
                for worker in _running_programs(job):
                    worker.outputs_asked = max(worker.outputs_asked, worker.outputs_stored + 1)

        await self._database.write(ask)
        job = await self._database.read_when(
            job_topic(job_id), lambda tx: tx.job(job_id), lambda job: not silent(job), _OUTPUTS_WAIT_SECONDS
        )
        if any(not worker.files_digest for worker in silent(job)):
            raise ElastrainError(f"The node of job {job_id} is still sending its files. Try again shortly.")

    async def CleanJob(self, request: pb.CleanJobRequest, caller: Caller) -> Job:
        job = await self._database.read(lambda tx: tx.job(names.job_id(request.name)))
        caller.require_owner(job)
        expiry = Expiry(self._database, self._blobs, self._logs)
        job = await expiry.delete_files_of(
            job.id, f"{caller.name} deleted its files, with `elastrain clean`."
        )
        await self._storage.forget_unused_uploads(job.user, job.created_at)
        return views.owners_job(job)


def _job_with_files(tx: Transaction, job_id: int, caller: Caller) -> JobRecord:
    job = tx.job(job_id)
    caller.require_owner(job)
    if job.files_expired:
        cause = job.files_removal or f"`elastrain events {job_id}` says when."
        raise NotFoundError(f"The files of job {job_id} have been deleted. {cause}")
    return job


def _require_run(job: JobRecord, run: int) -> None:
    if not 0 <= run <= job.run:
        raise NotFoundError(f"Job {job.id} has no run {run}. It has had {count_of(job.run, 'run')}.")


def _running_programs(job: JobRecord) -> list[WorkerRecord]:
    running = [each for each in job.everyone if each.state in (WorkerState.RUNNING, WorkerState.FROZEN)]
    return [worker for worker in running if runs.keeps_files(job, worker) and not worker.is_awaited]


def _is_of_one_process(job: JobRecord, request: pb.ReadLogRequest) -> bool:
    return bool(request.data_worker or (request.worker_rank and job_spec.is_live(job.spec)))


def _writers(tx: Transaction, job: JobRecord, request: pb.ReadLogRequest) -> list[WorkerRecord]:
    """A rank of a live job is that of the present, or else counts its added workers from the first."""

    def of_rank(rank: int) -> list[WorkerRecord]:
        return [worker for worker in tx.workers_of(job.id, rank) if request.run in (0, worker.run)]

    rank = request.worker_rank
    _require_run(job, request.run)
    if not _is_of_one_process(job, request):
        if not (writers := of_rank(rank)) and rank >= job.spec.max_workers:
            raise NotFoundError(f"Job {job.id} has had no worker {rank}.")
        return writers
    if not request.data_worker and rank < len(job.workers) and request.run in (0, job.run):
        return [worker for worker in job.workers if worker.id == views.public_job(job).workers[rank].id]
    number = request.data_worker or rank
    if number > len(past := of_rank(DATA_RANK if request.data_worker else 1)):
        raise NotFoundError(
            f"Job {job.id} has had no {'data ' if request.data_worker else ''}worker {number}."
        )
    return [past[number - 1]]
