"""LeaseService."""

import asyncio
import math
import posixpath
import time

from elastrain.base.errors import ConflictError, InvalidInputError, NotFoundError, PermissionDeniedError
from elastrain.v1 import lease_service_pb2 as pb
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.api import lease_changes, names
from elastrain_job_manager.api.lease_queue import waiting_jobs
from elastrain_job_manager.api.submissions import MAX_REQUEST_ID_CHARACTERS, accepted
from elastrain_job_manager.auth.access import Access, Caller, Kind
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store import leases as store
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.pipelines import new_job
from elastrain_job_manager.store.transaction import Transaction

MAX_PAGE_SIZE = 20
_PLANNER_SILENCE_SECONDS = 30.0
_PLANNER_WAIT_SECONDS = 3.0  # one that is running polls sooner than this


class LeaseApi:
    def __init__(self, database: Database, access: Access, blobs: BlobStore) -> None:
        self._database = database
        self._access = access
        self._blobs = blobs
        # Clusters can share a cloud account, and each releases the stray VMs that bear its prefix.
        self._prefix = f"lease-{access.cluster_id[:8]}-"
        self._provider, self._polled_at = "", -math.inf

    async def ListWaitingJobs(
        self, request: pb.ListWaitingJobsRequest, caller: Caller
    ) -> pb.ListWaitingJobsResponse:
        jobs = await self._database.read(lambda tx: waiting_jobs(tx, caller.name))
        return pb.ListWaitingJobsResponse(jobs=jobs)

    async def CreateAppliedPlan(self, request: pb.CreateAppliedPlanRequest, caller: Caller) -> pb.AppliedPlan:
        _require(Kind.ADMIN, caller)
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise InvalidInputError(f"request_id is longer than {MAX_REQUEST_ID_CHARACTERS} characters.")
        specs = await asyncio.to_thread(self._accepted_specs, request, caller.name)
        provider = await self._present_provider()
        if request.validate_only:
            return pb.AppliedPlan(provider=provider)
        lease_changes.check(request)

        def create(tx: Transaction) -> pb.AppliedPlan:
            def add_job(spec: JobSpec) -> JobRecord:
                job = new_job(tx, caller.name, spec)
                tx.add_job(job)
                return job

            if request.request_id and (earlier := store.plan_of_request(tx, caller.name, request.request_id)):
                return earlier
            plan = pb.AppliedPlan(user=caller.name, provider=provider, lease_prefix=self._prefix)
            return lease_changes.create(tx, request, specs, plan, add_job)

        return await self._database.write(create)

    def _accepted_specs(self, request: pb.CreateAppliedPlanRequest, user: str) -> dict[str, JobSpec]:
        specs = {}
        for name, given in request.job_specs.items():
            try:
                specs[name] = accepted(given)
            except InvalidInputError as error:
                raise InvalidInputError(f'task "{name[:80]}": {error}') from None
        for digest in {spec.workdir_digest for spec in specs.values()} - {""}:
            entries = self._blobs.entries(f"users/{user}", digest)
            self._blobs.require(f"users/{user}", [entry.digest for entry in entries if entry.digest])
            paths = {entry.path for entry in entries if entry.digest or entry.link_target}
            for path in {spec.requirements for spec in specs.values() if spec.workdir_digest == digest} - {
                ""
            }:
                if posixpath.normpath(path) not in paths:
                    raise InvalidInputError(f"requirements: {path} is not among the uploaded files.")
        return specs

    async def _present_provider(self) -> str:
        deadline = time.monotonic() + _PLANNER_WAIT_SECONDS
        while time.monotonic() - self._polled_at > _PLANNER_SILENCE_SECONDS:
            if time.monotonic() > deadline:
                raise ConflictError(
                    "No planner of this cluster can launch VMs. Start `elastrain up` or `elastrain serve "
                    "planner` with --provider FILE, or with --provider local for a trial."
                )
            await asyncio.sleep(0.1)
        return self._provider

    async def GetAppliedPlan(self, request: pb.GetAppliedPlanRequest, caller: Caller) -> pb.AppliedPlan:
        def get(tx: Transaction) -> pb.AppliedPlan:
            plan = _plan(tx, request.name)
            if request.include_vm_types:
                plan.terms.vm_types.extend(store.offers_of(tx, int(plan.id)))
            return plan

        return await self._database.read(get)

    async def ListAppliedPlans(
        self, request: pb.ListAppliedPlansRequest, caller: Caller
    ) -> pb.ListAppliedPlansResponse:
        size = min(names.page_size(request.page_size), MAX_PAGE_SIZE)
        before = names.id_in_token(request.page_token)
        found = await self._database.read(lambda tx: store.page_of_plans(tx, before, size + 1))
        plans, token = names.page(found, size, lambda plan: plan.id)
        return pb.ListAppliedPlansResponse(applied_plans=plans, next_page_token=token)

    async def CancelAppliedPlan(self, request: pb.CancelAppliedPlanRequest, caller: Caller) -> pb.AppliedPlan:
        _require(Kind.ADMIN, caller)
        return await self._database.write(
            lambda tx: lease_changes.cancel(tx, _plan(tx, request.name), caller.name)
        )

    async def PollAppliedPlans(
        self, request: pb.PollAppliedPlansRequest, caller: Caller
    ) -> pb.PollAppliedPlansResponse:
        _require(Kind.SERVICE, caller)
        self._provider, self._polled_at = request.provider, time.monotonic()
        reply = pb.PollAppliedPlansResponse(lease_prefix=self._prefix)
        reply.applied_plans.extend(await self._database.read(store.running_plans))
        for lease in (lease for plan in reply.applied_plans for lease in plan.leases):
            if lease.state == pb.Lease.STATE_PLANNED:
                reply.lease_tokens[lease.id] = self._access.lease_token(lease.id)
        reply.read_time.seconds = int(time.time())
        return reply

    async def UpdateAppliedPlan(self, request: pb.UpdateAppliedPlanRequest, caller: Caller) -> pb.AppliedPlan:
        _require(Kind.SERVICE, caller)
        new = request.applied_plan
        return await self._database.write(
            lambda tx: lease_changes.update(tx, _plan(tx, new.name), new, list(request.remarks))
        )


def _plan(tx: Transaction, name: str) -> pb.AppliedPlan:
    number = name.removeprefix("appliedPlans/")
    if not (number.isascii() and number.isdecimal() and len(number) < 19):
        raise NotFoundError(f'There is no applied plan "{number[:40]}". `elastrain leases` lists their ids.')
    return store.read_plan(tx, int(number))


def _require(kind: Kind, caller: Caller) -> None:
    if caller.kind is not kind:
        raise PermissionDeniedError(f"This needs {kind.value}, not {caller.kind.value}.")
