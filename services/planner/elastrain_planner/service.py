"""The planner as a service: it plans on request, and prices the queue when that changes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from elastrain.bus import Bus, in_background, run_on_events
from elastrain.rpc.connection import Connection
from elastrain.rpc.server import service_token_guard, serving
from elastrain.v1 import planner_pb2
from elastrain.v1.event_pb2 import Event
from elastrain.v1.scheduling_service_pb2 import AnnounceQuoteRequest, GetSnapshotRequest
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain_planner.files.prices import read_prices
from elastrain_planner.model import Task, VmType
from elastrain_planner.quote import quote, waiting_tasks

_WAKING_EVENTS = {Event.TYPE_JOB_SUBMITTED, Event.TYPE_JOB_CHANGED, Event.TYPE_JOB_ENDED}


class Planner:
    def __init__(self, job_manager: Connection, vm_types: Sequence[VmType]) -> None:
        self._scheduling = SchedulingServiceStub(job_manager.channel)
        self._vm_types = vm_types
        self._searching = asyncio.Semaphore(2)  # a search holds a thread for up to its time limit
        self._quoted: tuple[Task, ...] = ()

    async def PlanLeases(
        self, request: planner_pb2.PlanLeasesRequest, caller: object
    ) -> planner_pb2.PlanLeasesResponse:
        def plan() -> planner_pb2.PlanLeasesResponse:
            from elastrain_planner.api import (
                plan_leases,
            )  # it loads Numba, which an idle planner can do without

            return plan_leases(request)

        async with self._searching:
            return await asyncio.to_thread(plan)

    def quote_queue(self) -> None:
        if not self._vm_types:
            return
        tasks = waiting_tasks(self._scheduling.GetSnapshot(GetSnapshotRequest()), self._vm_types)
        if tasks and tasks != self._quoted:
            self._scheduling.AnnounceQuote(AnnounceQuoteRequest(message=quote(tasks, self._vm_types)))
        self._quoted = tasks


@asynccontextmanager
async def running(
    listen: str,
    job_manager: str,
    token: str,
    bus: Bus,
    interval_seconds: float,
    price_sources: Sequence[str],
    provider: str = "",
) -> AsyncIterator[str]:
    vm_types = [vm for source in price_sources for vm in read_prices(source).vm_types]
    with closing(Connection(job_manager, token)) as connection:
        planner = Planner(connection, vm_types)
        async with (
            serving("planner", listen, {planner_pb2: planner}, service_token_guard(token)) as address,
            in_background(
                run_on_events(bus, "planner", _WAKING_EVENTS, interval_seconds, planner.quote_queue)
            ),
        ):
            yield address
