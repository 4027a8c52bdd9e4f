"""The calls of JobService that make jobs."""

import asyncio
import posixpath
import re
import secrets
from collections.abc import Mapping, Sequence

from elastrain.base import job_spec, sweep
from elastrain.base.errors import ConflictError, InvalidInputError, LimitError, PermissionDeniedError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import lifecycle, memory, views
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction

MAX_REQUEST_ID_CHARACTERS = 128

_SEEDS = 2**31


class Submissions:
    def __init__(self, database: Database, blobs: BlobStore, storage: Storage, jobs_per_user: int) -> None:
        self._database, self._blobs, self._storage = database, blobs, storage
        self._jobs_per_user = jobs_per_user

    async def CreateJob(self, request: pb.CreateJobRequest, caller: Caller) -> Job:
        (job, *_) = await self._create([accepted(request.job.spec)], request, caller)
        return views.owners_job(job)

    async def CreateSweep(self, request: pb.CreateSweepRequest, caller: Caller) -> pb.Sweep:
        axes = {axis.name: list(axis.values) for axis in request.axes}
        if len(axes) < len(request.axes):
            raise InvalidInputError("sweep: a name is given twice.")
        specs = await asyncio.to_thread(_accepted_sweep, request.spec, axes)
        jobs = await self._create(specs, request, caller)
        if not (jobs[0].sweep_id or request.validate_only):
            raise ConflictError(f"That request id already made job {jobs[0].id}, which is not a sweep.")
        return views.sweep(jobs)

    async def _create(
        self, specs: Sequence[JobSpec], request: pb.CreateJobRequest | pb.CreateSweepRequest, caller: Caller
    ) -> list[JobRecord]:
        user, request_id, first = caller.name, request.request_id, specs[0]
        require_right_to(first.priority, caller)
        if len(request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InvalidInputError(f"request_id is longer than {MAX_REQUEST_ID_CHARACTERS} characters.")
        if caller.kind is Kind.USER:
            await self._storage.take(user, 0)
        if first.workdir_digest or (first.requirements and not request.validate_only):
            await asyncio.to_thread(self._require_upload, user, first)

        def create(tx: Transaction) -> list[JobRecord]:
            if request_id and (earlier := tx.job_of_request(user, request_id)):
                return tx.jobs_of_sweep(earlier.sweep_id) if earlier.sweep_id else [earlier]
            if (
                caller.kind is Kind.USER
                and (had := tx.count_unended_jobs(user)) + len(specs) > self._jobs_per_user
            ):
                raise LimitError(
                    f"{user} has {had} jobs that have not ended, and the limit is {self._jobs_per_user}. "
                    "Wait for some, or cancel them."
                )
            jobs = [new_job(tx, user, spec) for spec in specs]
            jobs[0].request_id = request_id or None
            for job in [] if request.validate_only else jobs:
                job.sweep_id = jobs[0].sweep_id
                tx.add_job(job)
                if isinstance(request, pb.CreateSweepRequest) and not job.sweep_id:
                    with tx.changing(job):
                        job.sweep_id = f"sweep-{job.id}"
            return jobs

        return await (self._database.read if request.validate_only else self._database.write)(create)

    def _require_upload(self, user: str, spec: JobSpec) -> None:
        entries = self._blobs.entries(f"users/{user}", spec.workdir_digest) if spec.workdir_digest else []
        self._blobs.require(f"users/{user}", [entry.digest for entry in entries if entry.digest])
        paths = {entry.path for entry in entries if entry.digest or entry.link_target}
        if spec.requirements and posixpath.normpath(spec.requirements) not in paths:
            raise InvalidInputError(f"requirements: {spec.requirements} is not among the uploaded files.")


def new_job(tx: Transaction, user: str, spec: JobSpec) -> JobRecord:
    """Ready for `tx.add_job`."""
    states = tx.states_of(spec.after)
    for job_id in set(spec.after) - states.keys():
        raise InvalidInputError(f"after: there is no job {job_id}.")
    job = JobRecord(user, spec, tx.now, traceparent=tx.traceparent, memory_key=memory.memory_key(user, spec))
    job.peak_bytes = tx.remembered_peak(job.memory_key) if job.memory_key else 0
    job.announce(Event.TYPE_JOB_SUBMITTED, f"{user} submitted it.")
    lifecycle.follow_earlier_jobs(job, states, tx.now)
    return job


def accepted(given: JobSpec) -> JobSpec:
    spec = _checked(given)
    spec.seed_was_given = spec.HasField("seed")
    if not spec.seed_was_given:
        spec.seed = secrets.randbelow(_SEEDS)
    return spec


def _accepted_sweep(given: JobSpec, axes: Mapping[str, Sequence[str]]) -> list[JobSpec]:
    specs = [accepted(spec) for spec in sweep.expand(_checked(given), axes)]
    if not given.HasField("seed"):  # drawn together, so that no two are alike
        for spec, seed in zip(specs, secrets.SystemRandom().sample(range(_SEEDS), len(specs)), strict=True):
            spec.seed = seed
    return specs


def _checked(given: JobSpec) -> JobSpec:
    for job_id in (each for each in given.after if not re.fullmatch(r"[0-9]{1,18}", each)):
        raise InvalidInputError(f'after: "{job_id[:80]}" is not a job id.')
    try:
        return job_spec.complete_new(given)
    except job_spec.SpecError as error:
        raise error.at() from None


def require_right_to(priority: int, caller: Caller) -> None:
    if priority == JobSpec.PRIORITY_URGENT and caller.kind is not Kind.ADMIN:
        raise PermissionDeniedError(
            "priority: only an admin can make a job urgent. Use high, and ask one to run "
            "`elastrain priority ID urgent`."
        )
