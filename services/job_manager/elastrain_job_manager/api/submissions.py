"""The calls of JobService that make jobs."""

import asyncio
import posixpath
import re
import secrets
from collections.abc import Callable, Mapping, Sequence

from elastrain.base import job_spec, search_space, sweep
from elastrain.base.errors import ConflictError, InvalidInputError, LimitError, PermissionDeniedError
from elastrain.v1 import job_service_pb2 as pb
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain_job_manager.api.inputs import check_inputs
from elastrain_job_manager.auth.access import Caller, Kind
from elastrain_job_manager.auth.limits import Storage
from elastrain_job_manager.domain import views
from elastrain_job_manager.domain.records import JobRecord, SearchRecord
from elastrain_job_manager.domain.seeds import SEEDS, seed_of_sampler, seeded
from elastrain_job_manager.domain.tuner import Tuner, trial_of
from elastrain_job_manager.store import searches
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.pipelines import new_job
from elastrain_job_manager.store.transaction import Transaction

MAX_REQUEST_ID_CHARACTERS = 128


_Request = pb.CreateJobRequest | pb.CreateSweepRequest | pb.CreateSearchRequest | pb.RerunJobRequest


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

    async def CreateSearch(self, request: pb.CreateSearchRequest, caller: Caller) -> pb.Sweep:
        template = _checked(request.spec)
        search = search_space.complete(request.search, template)

        def first_trials() -> list[JobSpec]:
            accepted(search_space.trial_spec(template, search_space.longest_values(search.axes)))
            tuner = Tuner(search, seed_of_sampler(template, 0))
            return [trial_of(template, tuner.propose()[1]) for _ in range(min(search.at_once, search.trials))]

        def add_search(tx: Transaction, jobs: list[JobRecord]) -> None:
            search.made_trials, search.closed = len(jobs), len(jobs) == search.trials
            searches.add(tx, SearchRecord(jobs[0].sweep_id, caller.name, template, search))

        jobs = await self._create(await asyncio.to_thread(first_trials), request, caller, add_search)
        record = await self._database.read(lambda tx: searches.find(tx, jobs[0].sweep_id))
        if not (record or request.validate_only):
            raise ConflictError(f"That request id already made job {jobs[0].id}, which is not of a search.")
        return views.sweep(jobs, record.search if record else search)

    async def _create(
        self,
        specs: Sequence[JobSpec],
        request: _Request,
        caller: Caller,
        once_added: Callable[[Transaction, list[JobRecord]], None] = lambda tx, jobs: None,
    ) -> list[JobRecord]:
        """`once_added` is a part of the transaction that adds them."""
        user, request_id, first = caller.name, request.request_id, specs[0]
        require_right_to(first.priority, caller)
        if len(request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InvalidInputError(f"request_id is longer than {MAX_REQUEST_ID_CHARACTERS} characters.")
        if caller.kind is Kind.USER:
            await self._storage.take(user, 0)
        if first.workdir_digest or (first.requirements and not request.validate_only):
            await asyncio.to_thread(self._require_upload, user, first)
        origins = {}
        if first.inputs:
            origins = await self._database.read(lambda tx: check_inputs(tx, self._blobs, user, first))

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
            if request.validate_only:
                return jobs
            for job in jobs:
                job.sweep_id = jobs[0].sweep_id
                job.provenance["inputs"] = origins
                tx.add_job(job)
                if isinstance(request, pb.CreateSweepRequest | pb.CreateSearchRequest) and not job.sweep_id:
                    with tx.changing(job):
                        job.sweep_id = f"sweep-{job.id}"
            once_added(tx, jobs)
            return jobs

        return await (self._database.read if request.validate_only else self._database.write)(create)

    def _require_upload(self, user: str, spec: JobSpec) -> None:
        entries = self._blobs.entries(f"users/{user}", spec.workdir_digest) if spec.workdir_digest else []
        self._blobs.require(f"users/{user}", [entry.digest for entry in entries if entry.digest])
        paths = {entry.path for entry in entries if entry.digest or entry.link_target}
        if spec.requirements and posixpath.normpath(spec.requirements) not in paths:
            raise InvalidInputError(f"requirements: {spec.requirements} is not among the uploaded files.")
        for name in {entry.path for entry in entries}.intersection(spec.inputs):
            raise InvalidInputError(
                f"inputs: the working directory has its own {name}. Give the input another name, or write "
                f"`{name}` in .elastrainignore."
            )


def accepted(given: JobSpec) -> JobSpec:
    return seeded(_checked(given))


def _accepted_sweep(given: JobSpec, axes: Mapping[str, Sequence[str]]) -> list[JobSpec]:
    specs = [accepted(spec) for spec in sweep.expand(_checked(given), axes)]
    if not given.HasField("seed"):  # drawn together, so that no two are alike
        for spec, seed in zip(specs, secrets.SystemRandom().sample(range(SEEDS), len(specs)), strict=True):
            spec.seed = seed
    return specs


def _checked(given: JobSpec) -> JobSpec:
    for job_id in (each for each in given.after if not re.fullmatch(r"(sweep-)?[1-9][0-9]{0,17}|0", each)):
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
