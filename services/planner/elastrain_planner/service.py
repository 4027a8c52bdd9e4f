"""The planner as a service: it plans on request, prices the queue, and carries out the applied plans."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from elastrain.base.rpc import tls
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import planner_pb2
from elastrain.v1.event_pb2 import Event
from elastrain.v1.lease_service_pb2 import ListWaitingJobsRequest
from elastrain.v1.lease_service_pb2_grpc import LeaseServiceStub
from elastrain.v1.scheduling_service_pb2 import AnnounceQuoteRequest
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain_kit.bus import Bus, in_background, run_on_events
from elastrain_kit.rpc_server import service_token_guard, serving
from elastrain_planner.applying.fleet import Fleet
from elastrain_planner.applying.loop import LaunchLoop
from elastrain_planner.applying.provider import read_provider
from elastrain_planner.files.prices import read_prices
from elastrain_planner.model import Task, VmType
from elastrain_planner.quote import quote, read_queue

_WAKING_EVENTS = {Event.TYPE_JOB_SUBMITTED, Event.TYPE_JOB_CHANGED, Event.TYPE_JOB_ENDED}
_LEASE_EVENTS = {Event.TYPE_LEASE_CHANGED, Event.TYPE_JOB_ENDED, Event.TYPE_NODE_JOINED, Event.TYPE_NODE_LOST}
_LEASE_ROUND_SECONDS = 1.0
_SECONDS_BETWEEN_QUOTES = 20.0


class Planner:
    def __init__(self, job_manager: Connection, vm_types: Sequence[VmType]) -> None:
        self._scheduling = SchedulingServiceStub(job_manager.channel)
        self._leases = LeaseServiceStub(job_manager.channel)
        self._vm_types = [vm for vm in vm_types if not vm.spot]
        self._searching = asyncio.Semaphore(2)  # a search holds a thread for up to its time limit
        self._quoted: list[Task] = []
        self._quoted_at = -math.inf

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
        if not self._vm_types or time.monotonic() - self._quoted_at < _SECONDS_BETWEEN_QUOTES:
            return
        tasks = read_queue(self._leases.ListWaitingJobs(ListWaitingJobsRequest()).jobs, self._vm_types).tasks
        if tasks and tasks != self._quoted:
            self._scheduling.AnnounceQuote(AnnounceQuoteRequest(message=quote(tasks, self._vm_types)))
            self._quoted_at = time.monotonic()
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
    commands = read_provider(provider, job_manager) if provider else None
    if commands:
        commands.require_encryption(has_tls=bool(tls.authority_for(token)))
    with closing(Connection(job_manager, token)) as connection:
        planner = Planner(connection, vm_types)
        async with serving("planner", listen, {planner_pb2: planner}, service_token_guard(token)) as address:
            loops = [run_on_events(bus, "planner", _WAKING_EVENTS, interval_seconds, planner.quote_queue)]
            if commands:
                launch = LaunchLoop(LeaseServiceStub(connection.channel), Fleet(commands)).run_round
                seconds = min(_LEASE_ROUND_SECONDS, commands.list_interval)
                loops.append(run_on_events(bus, "launch-loop", _LEASE_EVENTS, seconds, launch))
            async with in_background(*loops):
                yield address
