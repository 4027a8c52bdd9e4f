"""JobService: here, the calls that look at jobs or steer them."""

from collections.abc import Callable

from elastrain.base.errors import ConflictError, InvalidInputError, NotFoundError, PermissionDeniedError
from elastrain.base.rpc.wire import StaleEtagError
from elastrain.base.sweep import MAX_JOBS
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager.api import names
from elastrain_job_manager.api.job_files import JobFiles
from elastrain_job_manager.api.reruns import Reruns
from elastrain_job_manager.api.submissions import require_right_to
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import budgets, lifecycle, memory, pausing, runs, views
from elastrain_job_manager.domain.records import ENDED, JobRecord, State
from elastrain_job_manager.store import history, libraries, searches
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.files.job_blobs import JobBlobs
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.topics import OUTBOX_TOPIC, job_topic
from elastrain_job_manager.store.transaction import Transaction

MAX_WAIT_SECONDS = 20

_FIRST_SAVE_SECONDS = 2.0


class JobApi(Reruns, JobFiles):
    def __init__(
        self,
        database: Database,
        blobs: BlobStore,
        job_blobs: JobBlobs,
        logs: LogStore,
        storage: Storage,
        jobs_per_user: int,
    ) -> None:
        Reruns.__init__(self, database, blobs, storage, jobs_per_user)
        JobFiles.__init__(self, database, blobs, job_blobs, logs, storage)

    async def GetJob(self, request: pb.GetJobRequest, caller: Caller) -> Job:
        return await self._database.read(lambda tx: _in_full(tx, caller, tx.job(names.job_id(request.name))))

    async def WaitJob(self, request: pb.WaitJobRequest, caller: Caller) -> Job:
        job_id = names.job_id(request.name)
        seconds = request.timeout.ToMilliseconds() / 1000 if request.HasField("timeout") else MAX_WAIT_SECONDS

        def read(tx: Transaction) -> Job | None:
            """Each line of its log wakes this, so nothing is built until there is news."""
            job = tx.job(job_id)
            return None if str(job.version) == request.etag else _in_full(tx, caller, job)

        job = await self._database.read_when(job_topic(job_id), read, bool, min(seconds, MAX_WAIT_SECONDS))
        return job or await self.GetJob(pb.GetJobRequest(name=request.name), caller)

    async def ListJobs(self, request: pb.ListJobsRequest, caller: Caller) -> pb.ListJobsResponse:
        size, before = names.page_size(request.page_size), names.id_in_token(request.page_token)
        narrowing = names.narrowing(request.states, request.since_time, request.tags)
        found = await self._database.read(
            lambda tx: tx.page_of_jobs(
                before,
                size + 1,
                request.user,
                request.active_only,
                request.sweep_id,
                request.name_prefix,
                narrowing,
            )
        )
        jobs, token = names.page(found, size, lambda job: job.id)
        return pb.ListJobsResponse(jobs=[_as_seen_by(caller, job) for job in jobs], next_page_token=token)

    async def CancelJob(self, request: pb.CancelJobRequest, caller: Caller) -> Job:
        return await self._change(
            request.name, caller, lambda job, now: lifecycle.cancel(job, caller.name, now)
        )

    async def GetSweep(self, request: pb.GetSweepRequest, caller: Caller) -> pb.Sweep:
        def read(tx: Transaction) -> pb.Sweep:
            sweep_id = names.printable(request.name.removeprefix("sweeps/"), "name")
            if not (ids := history.search_jobs(tx, MAX_JOBS, sweep_id=sweep_id) if sweep_id else []):
                raise NotFoundError(f'There is no sweep "{sweep_id[:40]}".')
            search = views.search(searches.find(tx, sweep_id), is_for_owner=caller.owns(tx.job(ids[0])))
            return pb.Sweep(
                name=f"sweeps/{sweep_id}", id=sweep_id, job_ids=map(str, ids[::-1]), search=search
            )

        return await self._database.read(read)

    async def CancelSweep(self, request: pb.CancelSweepRequest, caller: Caller) -> pb.Sweep:
        def cancel(tx: Transaction) -> pb.Sweep:
            sweep_id = request.name.removeprefix("sweeps/")
            if not (jobs := tx.jobs_of_sweep(sweep_id) if sweep_id else []):
                raise NotFoundError(f'There is no sweep "{sweep_id[:40]}".')
            caller.require_owner(jobs[0])
            record = searches.find(tx, sweep_id)
            if record:
                searches.cancel(tx, record, caller.name)
            _cancel_all(tx, jobs, caller)
            return views.sweep(jobs, record.search if record else None)

        return await self._database.write(cancel)

    async def CancelUserJobs(
        self, request: pb.CancelUserJobsRequest, caller: Caller
    ) -> pb.CancelUserJobsResponse:
        user = names.printable(request.user, "user")

        def cancel(tx: Transaction) -> list[JobRecord]:
            if not tx.user(user):
                raise NotFoundError(f'There is no user "{user[:80]}".')
            if caller.kind is not Kind.ADMIN and caller.name != user:
                raise PermissionDeniedError(f"Only {user} and admins can cancel the jobs of {user}.")
            for record in (each for each in searches.unfinished(tx) if each.user == user):
                searches.cancel(tx, record, caller.name)
            jobs = tx.page_of_jobs(None, tx.count_unended_jobs(user), user, active_only=True)[::-1]
            _cancel_all(tx, jobs, caller)
            return jobs

        return pb.CancelUserJobsResponse(job_ids=[str(job.id) for job in await self._database.write(cancel)])

    async def TagJob(self, request: pb.TagJobRequest, caller: Caller) -> Job:
        def tag(tx: Transaction) -> JobRecord:
            with tx.changing(tx.job(names.job_id(request.name))) as job:
                caller.require_owner(job)
                before = list(job.spec.tags)
                lifecycle.retag(job, request.add, request.remove)
                tx.copy_tags(job, before)
            return job

        return views.owners_job(await self._database.write(tag))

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

        owner = await self._database.read(lambda tx: tx.user(tx.job(names.job_id(request.name)).user))

        def resume(job: JobRecord, now: float) -> None:
            if owner and budgets.bars_a_session(owner, job):
                raise ConflictError(budgets.warning(owner))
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


def _cancel_all(tx: Transaction, jobs: list[JobRecord], caller: Caller) -> None:
    for job in jobs:
        if job.state not in ENDED:
            with tx.changing(job):
                lifecycle.cancel(job, caller.name, tx.now)


def _in_full(tx: Transaction, caller: Caller, record: JobRecord) -> Job:
    job = _as_seen_by(caller, record)
    if caller.owns(record):
        job.provenance.libraries.update(libraries.read(tx, record.provenance.get("libraries", "")))
    return job


def _as_seen_by(caller: Caller, job: JobRecord) -> Job:
    return views.owners_job(job) if caller.owns(job) else views.public_job(job)
