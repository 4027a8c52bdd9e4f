"""The loop around the policy: read a snapshot, ask for grants, propose a plan."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import gpu_expander_pb2
from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.memory_controller_pb2 import ComputeGrantsResponse
from elastrain.v1.memory_controller_pb2_grpc import MemoryControllerServiceStub
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain_gpu_expander.forecast import foretell
from elastrain_gpu_expander.mirror import Mirror
from elastrain_gpu_expander.policy import decide
from elastrain_kit.bus import Bus, in_background, run_on_events
from elastrain_kit.rpc_server import service_token_guard, serving

log = logging.getLogger(__name__)

_WAKING_EVENTS = set(Event.Type.values()) - {
    Event.TYPE_WORKER_ASSIGNED,
    Event.TYPE_JOB_RESIZED,
    Event.TYPE_LEASE_QUOTED,
    Event.TYPE_LEASE_CHANGED,
    Event.TYPE_JOB_IDLE,
}
_TRIES = 5
_RESTS_FOR_A_FORECAST = 20  # so that forecasts take a twentieth of the time at most


class Expander:
    def __init__(
        self, job_manager: Connection, mem_controller: Connection, *, pack: bool, jobs_per_card: int
    ) -> None:
        self._pack, self._jobs_per_card = pack, jobs_per_card
        self._scheduling = SchedulingServiceStub(job_manager.channel)
        self._memory = MemoryControllerServiceStub(mem_controller.channel)
        self._has_controller = True
        self._mirror = Mirror()
        self._next_forecast_at = 0.0

    async def PreviewPlan(self, request: gpu_expander_pb2.PreviewPlanRequest, caller: object) -> pb.Plan:
        def preview() -> pb.Plan:
            if request.HasField("snapshot"):
                return self._plan(Mirror(request.snapshot))
            mirror = Mirror(self._scheduling.GetSnapshot(pb.GetSnapshotRequest()))
            mirror.claims = self._mirror.claims
            return self._plan(mirror)

        return await asyncio.to_thread(preview)

    def schedule(self) -> None:
        # A job that changed since the snapshot is skipped, and no event may follow to bring it up again.
        for _ in range(_TRIES):
            self._mirror.update(
                self._scheduling.GetSnapshot(pb.GetSnapshotRequest(since=self._mirror.cursor))
            )
            plan = self._plan(self._mirror, may_foretell=True)
            if (
                not (plan.changes or plan.forecasts)
                or not self._scheduling.ApplyPlan(pb.ApplyPlanRequest(plan=plan)).skipped_job_ids
            ):
                return

    def _plan(self, mirror: Mirror, *, may_foretell: bool = False) -> pb.Plan:
        if not mirror.has_jobs:
            return pb.Plan()
        cluster = mirror.cluster(self._grants(mirror), pack=self._pack, jobs_per_card=self._jobs_per_card)
        changes = decide(cluster, mirror.now)
        plan, began = mirror.plan(changes), time.monotonic()
        # No start waits for a forecast. It wakes the expander again anyway.
        is_settled = not any(change.start or change.stop for change in changes.values())
        if may_foretell and is_settled and began >= self._next_forecast_at:
            plan.forecasts.extend(mirror.forecasts(foretell(cluster, changes, mirror.now)))
            self._next_forecast_at = began + _RESTS_FOR_A_FORECAST * (time.monotonic() - began)
        return plan

    def _grants(self, mirror: Mirror) -> ComputeGrantsResponse:
        try:
            grants = self._memory.ComputeGrants(mirror.grants_request(), timeout=2)
        except ElastrainError as error:
            if self._has_controller:
                log.warning("Memory controller: %s Until it is back, jobs get only whole devices.", error)
            self._has_controller = False
            return ComputeGrantsResponse()
        self._has_controller = True
        return grants


@asynccontextmanager
async def running(
    listen: str,
    job_manager: str,
    mem_controller: str,
    token: str,
    bus: Bus,
    interval_seconds: float,
    *,
    pack: bool = False,
    jobs_per_card: int = 4,
) -> AsyncIterator[str]:
    with (
        closing(Connection(job_manager, token)) as jobs,
        closing(Connection(mem_controller, token)) as memory,
    ):
        expander = Expander(jobs, memory, pack=pack, jobs_per_card=jobs_per_card)
        async with (
            serving(
                "gpu-expander", listen, {gpu_expander_pb2: expander}, service_token_guard(token)
            ) as address,
            in_background(
                run_on_events(bus, "gpu-expander", _WAKING_EVENTS, interval_seconds, expander.schedule)
            ),
        ):
            yield address
