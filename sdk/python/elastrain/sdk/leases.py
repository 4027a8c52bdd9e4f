"""Plans that were applied: the VMs that they lease, and their tasks. For admins."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from elastrain.sdk.session import Session
from elastrain.v1 import lease_service_pb2 as pb
from elastrain.v1.job_pb2 import Job, JobSpec
from elastrain.v1.lease_service_pb2_grpc import LeaseServiceStub

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Lease:
    id: str
    instance_type: str
    gpu_type: str
    gpus: int
    usd_per_hour: float
    cloud: str
    region: str
    zone: str
    spot: bool
    state: str
    reason: str
    cost: float
    planned_cost: float
    seconds: int
    planned_seconds: int
    shutdown_at: str | None


@dataclass(frozen=True)
class LeasedTask:
    name: str
    job: str
    state: str
    lease: str | None
    given_up: str | None


@dataclass(frozen=True)
class AppliedPlan:
    """Money is in US dollars."""

    id: str
    user: str
    provider: str
    state: str
    reason: str
    cost: float
    planned_cost: float
    limit: float
    created_at: str
    seconds: int
    planned_seconds: int
    new_plans: int
    leases: list[Lease]
    tasks: list[LeasedTask]


class Leases:
    """Get it from `Client.leases`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stub = LeaseServiceStub(session.connection.channel)

    def plans(self) -> list[AppliedPlan]:
        """Oldest first."""
        pages = self._session.pages(self._stub.ListAppliedPlans, pb.ListAppliedPlansRequest())
        return [_plan(plan) for page in pages for plan in page.applied_plans][::-1]

    def plan(self, plan_id: str) -> AppliedPlan:
        request = pb.GetAppliedPlanRequest(name=f"appliedPlans/{plan_id}")
        return _plan(self._session.call(self._stub.GetAppliedPlan, request))

    def cancel(self, plan_id: str) -> AppliedPlan:
        request = pb.CancelAppliedPlanRequest(name=f"appliedPlans/{plan_id}")
        return _plan(self._session.call(self._stub.CancelAppliedPlan, request))

    def wait(self, plan_id: str, on_change: Callable[[str], None] = lambda line: None) -> AppliedPlan:
        """Until its VMs are gone."""
        told: dict[str, str] = {}
        while True:
            plan = self.plan(plan_id)
            news = {lease.id: lease.state for lease in plan.leases if lease.state != "planned"}
            news |= {f"{task.name} (job {task.job})": task.state for task in plan.tasks}
            news[f"Plan {plan.id}"] = plan.reason
            for name, state in news.items():
                if told.get(name, "queued") != state:
                    on_change(f"{name}: {state}")
            told = news
            if plan.state != "running":
                return plan
            time.sleep(_POLL_SECONDS)

    def waiting_jobs(self) -> list[pb.WaitingJob]:
        """What the planner needs to know of the queue."""
        return list(self._session.call(self._stub.ListWaitingJobs, pb.ListWaitingJobsRequest()).jobs)

    def provider_for(self, specs: Mapping[str, JobSpec]) -> str:
        """Raises if the caller may not apply a plan with these jobs, or nothing would launch its VMs."""
        request = pb.CreateAppliedPlanRequest(job_specs=specs, validate_only=True)
        return self._session.call(self._stub.CreateAppliedPlan, request).provider

    def apply(self, request: pb.CreateAppliedPlanRequest, workdir: Path | None = None) -> AppliedPlan:
        """`workdir` is uploaded, for the tasks that are not yet jobs."""
        if workdir:
            digest = self._session.upload(workdir)
            for spec in request.job_specs.values():
                spec.workdir_digest = digest
        request.request_id = os.urandom(16).hex()
        return _plan(self._session.call(self._stub.CreateAppliedPlan, request))


def _plan(plan: pb.AppliedPlan) -> AppliedPlan:
    now = int(time.time())
    return AppliedPlan(
        id=plan.id,
        user=plan.user,
        provider=plan.provider,
        state=_word(plan.State.Name(plan.state)),
        reason=plan.reason,
        cost=round(plan.cost_usd, 9),
        planned_cost=round(plan.planned_cost_usd, 9),
        limit=round(plan.limit_usd, 9),
        created_at=plan.create_time.ToJsonString(),
        seconds=max((plan.end_time.seconds or now) - plan.create_time.seconds, 0),
        planned_seconds=plan.planned_end_time.seconds - plan.create_time.seconds,
        new_plans=plan.revisions,
        leases=[_lease(lease, now) for lease in plan.leases],
        tasks=[
            LeasedTask(
                task.task.name,
                task.job_id,
                _word(Job.State.Name(task.job_state)),
                task.lease or None,
                task.left_reason or None,
            )
            for task in plan.tasks
        ],
    )


def _lease(lease: pb.Lease, now: int) -> Lease:
    of_the_vm = ("instance_type", "gpu_type", "gpus", "usd_per_hour", "cloud", "region", "zone", "spot")
    return Lease(
        id=lease.id,
        **{key: getattr(lease.vm_type, key) for key in of_the_vm},
        state=_word(lease.State.Name(lease.state)),
        reason=lease.reason,
        cost=round(lease.cost_usd, 9),
        planned_cost=round(lease.planned_cost_usd, 9),
        seconds=max((lease.end_time.seconds or now) - (lease.launch_time.seconds or now), 0),
        planned_seconds=lease.planned_duration.seconds,
        shutdown_at=lease.shutdown_time.ToJsonString() if lease.shutdown_time.seconds else None,
    )


def _word(state: str) -> str:
    return state.removeprefix("STATE_").lower()
