"""JobService."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable

from elastrain import job_spec
from elastrain.errors import InvalidInputError, PermissionDeniedError
from elastrain.rpc.wire import StaleEtagError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.folder_pb2 import Folder
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager import lifecycle, views
from elastrain_job_manager.access import Caller, Kind
from elastrain_job_manager.api import names
from elastrain_job_manager.files.blob_store import BlobStore
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.files.outputs import merge_outputs
from elastrain_job_manager.records import ENDED, JobRecord, State, WorkerRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction, job_topic

MAX_WAIT_SECONDS = 20
MAX_REQUEST_ID_CHARACTERS = 128


class JobApi:
    def __init__(self, database: Database, blobs: BlobStore, logs: LogStore) -> None:
        self._database = database
        self._blobs = blobs
        self._logs = logs

    async def CreateJob(self, request: pb.CreateJobRequest, caller: Caller) -> Job:
        spec = _accepted(request.job.spec)
        _require_right_to(spec.priority, caller)
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InvalidInputError(f"request_id is longer than {MAX_REQUEST_ID_CHARACTERS} characters.")
        if spec.workdir_digest:
            await asyncio.to_thread(self._require_upload, caller.name, spec.workdir_digest)

        def create(tx: Transaction) -> JobRecord:
            if request.request_id and (earlier := tx.job_of_request(caller.name, request.request_id)):
                return earlier
            states = tx.states_of(spec.after)
            for job_id in set(spec.after) - states.keys():
                raise InvalidInputError(f"after: there is no job {job_id}.")
            job = JobRecord(caller.name, spec, tx.now, request.request_id or None, tx.traceparent)
            job.announce(Event.TYPE_JOB_SUBMITTED, f"{caller.name} submitted it.")
            lifecycle.follow_earlier_jobs(job, states, tx.now)
            if not request.validate_only:
                tx.add_job(job)
            return job

        run = self._database.read if request.validate_only else self._database.write
        return views.owners_job(await run(create))

    def _require_upload(self, user: str, digest: str) -> None:
        entries = self._blobs.entries(f"users/{user}", digest)
        self._blobs.require(f"users/{user}", [entry.digest for entry in entries if entry.digest])

    async def GetJob(self, request: pb.GetJobRequest, caller: Caller) -> Job:
        return _as_seen_by(caller, await self._database.read(lambda tx: tx.job(names.job_id(request.name))))

    async def WaitJob(self, request: pb.WaitJobRequest, caller: Caller) -> Job:
        job_id = names.job_id(request.name)
        seconds = request.timeout.ToMilliseconds() / 1000 if request.HasField("timeout") else MAX_WAIT_SECONDS
        job = await self._database.read_when(
            job_topic(job_id),
            lambda tx: tx.job(job_id),
            lambda job: str(job.version) != request.etag,
            min(seconds, MAX_WAIT_SECONDS),
        )
        return _as_seen_by(caller, job)

    async def ListJobs(self, request: pb.ListJobsRequest, caller: Caller) -> pb.ListJobsResponse:
        size, before = names.page_size(request.page_size), names.id_in_token(request.page_token)
        found = await self._database.read(
            lambda tx: tx.page_of_jobs(before, size + 1, request.user, request.active_only)
        )
        jobs, token = names.page(found, size, lambda job: job.id)
        return pb.ListJobsResponse(jobs=[_as_seen_by(caller, job) for job in jobs], next_page_token=token)

    async def CancelJob(self, request: pb.CancelJobRequest, caller: Caller) -> Job:
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.cancel(job, caller.name, now)
        )

    async def PauseJob(self, request: pb.PauseJobRequest, caller: Caller) -> Job:
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.pause(job, caller.name, now)
        )

    async def ResumeJob(self, request: pb.ResumeJobRequest, caller: Caller) -> Job:
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.resume(job, caller.name, now)
        )

    async def ResizeJob(self, request: pb.ResizeJobRequest, caller: Caller) -> Job:
        def resize(job: JobRecord, now: float) -> None:
            if request.etag and request.etag != str(job.version):
                raise StaleEtagError(f"Job {job.id} has changed since it had etag {request.etag}.")
            lifecycle.resize(job, request.min_workers, request.max_workers)

        return await self._change(request.name, caller, resize)

    async def PrioritizeJob(self, request: pb.PrioritizeJobRequest, caller: Caller) -> Job:
        if not request.priority or request.priority not in JobSpec.Priority.values():
            raise InvalidInputError("priority: give low, normal, high or urgent.")
        _require_right_to(request.priority, caller)
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.prioritize(job, request.priority, caller.name)
        )

    async def _change(self, name: str, caller: Caller, change: Callable[[JobRecord, float], None]) -> Job:
        def run(tx: Transaction) -> JobRecord:
            with tx.changing(tx.job(names.job_id(name))) as job:
                caller.require_owner(job)
                change(job, tx.now)
            return job

        return views.owners_job(await self._database.write(run))

    async def ReadLog(self, request: pb.ReadLogRequest, caller: Caller) -> AsyncIterator[pb.ReadLogResponse]:
        if request.offset_bytes < 0:
            raise InvalidInputError("offset_bytes cannot be negative.")
        offset = request.offset_bytes
        while True:
            with self._database.watching(job_topic(names.job_id(request.name))) as changed:
                job, chiefs = await self._job_and_chiefs(request.name, caller)
                chief_ids = [chief.id for chief in chiefs]
                while data := await asyncio.to_thread(self._logs.read, job.id, chief_ids, offset):
                    offset += len(data)
                    yield pb.ReadLogResponse(data=data)
                if job.state in ENDED or not request.follow:
                    break
                await changed.wait()
        if rest := self._error_of_another_worker(job, chief_ids)[
            offset - self._logs.size(job.id, chief_ids) :
        ]:
            yield pb.ReadLogResponse(data=rest)

    def _error_of_another_worker(self, job: JobRecord, chief_ids: list[int]) -> bytes:
        """What made the job fail, unless the chief's own log ends with the same error."""
        if job.state != State.FAILED or not job.error_output.strip():
            return b""
        if views.last_line(job.error_output) in self._logs.last_words(job.id, chief_ids[-1]):
            return b""
        return f"\nelastrain: {job.reason} Its last output:\n{job.error_output}".encode()

    async def GetOutputs(self, request: pb.GetOutputsRequest, caller: Caller) -> Folder:
        job, chiefs = await self._job_and_chiefs(request.name, caller)
        if job.state == State.SUCCEEDED and job.resumable:
            chiefs = chiefs[-1:]  # it got the earlier ones' files from its checkpoint
        digests = [chief.files_digest for chief in chiefs if chief.files_digest]
        return await asyncio.to_thread(
            merge_outputs, (self._blobs.entries(f"jobs/{job.id}", digest) for digest in digests)
        )

    async def _job_and_chiefs(self, name: str, caller: Caller) -> tuple[JobRecord, list[WorkerRecord]]:
        job_id = names.job_id(name)
        job, chiefs = await self._database.read(lambda tx: (tx.job(job_id), tx.chiefs_of(job_id)))
        caller.require_owner(job)
        return job, chiefs

    async def ListEvents(self, request: pb.ListEventsRequest, caller: Caller) -> pb.ListEventsResponse:
        size, after = names.page_size(request.page_size), names.id_in_token(request.page_token) or 0

        def query(tx: Transaction) -> list[Event]:
            job_id = tx.job(names.job_id(request.parent)).id if request.parent else None
            return tx.page_of_events(after, size + 1, job_id)

        events, token = names.page(await self._database.read(query), size, lambda event: event.id)
        return pb.ListEventsResponse(events=events, next_page_token=token)


def _accepted(given: JobSpec) -> JobSpec:
    try:
        spec = job_spec.complete(given)
    except job_spec.SpecError as error:
        raise error.at() from None
    if spec.requirements:
        raise InvalidInputError(
            "requirements: this version cannot install a job's own packages. Install them in the nodes' "
            "environment, and leave the key out."
        )
    if spec.min_data_workers:
        raise InvalidInputError("data_workers: this version starts none, so the range must begin at 0.")
    if not spec.HasField("seed"):
        spec.seed = secrets.randbelow(2**31)
    return spec


def _require_right_to(priority: int, caller: Caller) -> None:
    if priority == JobSpec.PRIORITY_URGENT and caller.kind is not Kind.ADMIN:
        raise PermissionDeniedError(
            "priority: only an admin can make a job urgent. Use high, and ask one to run "
            "`elastrain priority ID urgent`."
        )


def _as_seen_by(caller: Caller, job: JobRecord) -> Job:
    return views.owners_job(job) if caller.owns(job) else views.public_job(job)
