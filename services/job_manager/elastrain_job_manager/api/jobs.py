"""JobService: here, the calls that look at jobs or steer them."""

from collections.abc import Callable

from elastrain.base.errors import InvalidInputError, NotFoundError
from elastrain.base.rpc.wire import StaleEtagError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager.api import names
from elastrain_job_manager.api.job_files import JobFiles
from elastrain_job_manager.api.submissions import Submissions, require_right_to
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import lifecycle, memory, pausing, runs, views
from elastrain_job_manager.domain.records import ENDED, JobRecord, State
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.transaction import OUTBOX_TOPIC, Transaction, job_topic

MAX_WAIT_SECONDS = 20

_FIRST_SAVE_SECONDS = 2.0


class JobApi(Submissions, JobFiles):
    def __init__(
        self,
        database: Database,
        blobs: BlobStore,
        job_blobs: JobBlobs,
        logs: LogStore,
        storage: Storage,
        jobs_per_user: int,
    ) -> None:
        Submissions.__init__(self, database, blobs, storage, jobs_per_user)
        JobFiles.__init__(self, database, blobs, job_blobs, logs, storage)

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
            lambda tx: tx.page_of_jobs(
                before, size + 1, request.user, request.active_only, request.sweep_id, request.name_prefix
            )
        )
        jobs, token = names.page(found, size, lambda job: job.id)
        return pb.ListJobsResponse(jobs=[_as_seen_by(caller, job) for job in jobs], next_page_token=token)

    async def CancelJob(self, request: pb.CancelJobRequest, caller: Caller) -> Job:
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.cancel(job, caller.name, now)
        )

    async def CancelSweep(self, request: pb.CancelSweepRequest, caller: Caller) -> pb.Sweep:
        def cancel(tx: Transaction) -> list[JobRecord]:
            sweep_id = request.name.removeprefix("sweeps/")
            if not (jobs := tx.jobs_of_sweep(sweep_id) if sweep_id else []):
                raise NotFoundError(f'There is no sweep "{sweep_id[:40]}".')
            for job in jobs:
                caller.require_owner(job)
                if job.state not in ENDED:
                    with tx.changing(job):
                        lifecycle.cancel(job, caller.name, tx.now)
            return jobs

        return views.sweep(await self._database.write(cancel))

    async def PauseJob(self, request: pb.PauseJobRequest, caller: Caller) -> Job:
        job_id = names.job_id(request.name)
        if not request.force:  # what it has only just saved may be on its way here
            await self._database.read_when(
                job_topic(job_id),
                lambda tx: tx.job(job_id),
                lambda job: not (caller.owns(job) and runs.stop_loses_work(job)),
                _FIRST_SAVE_SECONDS,
            )
        return await self._change(
            request.name, caller, lambda job, now: pausing.pause(job, caller.name, now, force=request.force)
        )

    async def ResumeJob(self, request: pb.ResumeJobRequest, caller: Caller) -> Job:
        nodes = await self._database.read(Transaction.nodes)
        limit = request.time_limit.ToMilliseconds() / 1000 if request.HasField("time_limit") else None

        def resume(job: JobRecord, now: float) -> None:
            types = {device.type for device in memory.usable_devices(job, nodes)}
            pausing.resume(job, caller.name, types, now, inexact=request.inexact, limit_seconds=limit)

        return await self._change(request.name, caller, resume)

    async def ResizeJob(self, request: pb.ResizeJobRequest, caller: Caller) -> Job:
        def resize(job: JobRecord, now: float) -> None:
            if request.etag and request.etag != str(job.version):
                raise StaleEtagError(f"Job {job.id} has changed since it had etag {request.etag}.")
            lifecycle.resize(job, request.min_workers, request.max_workers)

        return await self._change(request.name, caller, resize)

    async def PrioritizeJob(self, request: pb.PrioritizeJobRequest, caller: Caller) -> Job:
        if not request.priority or request.priority not in JobSpec.Priority.values():
            raise InvalidInputError("priority: give low, normal, high or urgent.")
        require_right_to(request.priority, caller)
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.prioritize(job, request.priority, caller.name)
        )

    async def _change(self, name: str, caller: Caller, change: Callable[[JobRecord, float], None]) -> Job:
        def run(tx: Transaction) -> JobRecord:
            with tx.changing(tx.job(names.job_id(name))) as job:
                caller.require_owner(job)
                change(job, tx.now)
                if job.state == State.QUEUED:
                    tx.keyring.opened(job.spec)  # refuses to resume a job whose secrets no key opens
            return job

        return views.owners_job(await self._database.write(run))

    async def ListEvents(self, request: pb.ListEventsRequest, caller: Caller) -> pb.ListEventsResponse:
        size, after = names.page_size(request.page_size), names.id_in_token(request.page_token) or 0

        def query(tx: Transaction) -> list[Event]:
            job_id = tx.job(names.job_id(request.parent)).id if request.parent else None
            return tx.page_of_events(
                max(after, request.after_id),
                size + (not request.newest),
                job_id,
                request.newest,
                lambda owner: caller.kind is Kind.ADMIN or owner == caller.name,
            )

        seconds = min(request.wait.ToMilliseconds() / 1000, MAX_WAIT_SECONDS)
        found = await self._database.read_when(OUTBOX_TOPIC, query, bool, seconds)
        events, token = names.page(found, size, lambda event: event.id)
        return pb.ListEventsResponse(events=events, next_page_token=token)


def _as_seen_by(caller: Caller, job: JobRecord) -> Job:
    return views.owners_job(job) if caller.owns(job) else views.public_job(job)
