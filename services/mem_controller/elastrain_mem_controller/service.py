"""Keeps each device's offer up to date, and answers the expander."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from elastrain.bus import Bus, in_background, run_on_events
from elastrain.rpc.connection import Connection
from elastrain.rpc.server import service_token_guard, serving
from elastrain.v1 import memory_controller_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain.v1.scheduling_service_pb2 import GetSnapshotRequest
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain_mem_controller import grants

_WAKING_EVENTS = {Event.TYPE_NODE_JOINED, Event.TYPE_NODE_LOST}


class MemoryController:
    def __init__(self, job_manager: Connection) -> None:
        self._scheduling = SchedulingServiceStub(job_manager.channel)
        self._offers: dict[str, int | None] = {}

    def refresh(self) -> None:
        nodes = self._scheduling.GetSnapshot(GetSnapshotRequest()).nodes
        self._offers = {d.id: grants.offered_bytes(d) for node in nodes if node.online for d in node.devices}

    async def ComputeGrants(
        self, request: pb.ComputeGrantsRequest, caller: object
    ) -> pb.ComputeGrantsResponse:
        if not self._offers.keys() >= set(request.device_ids):  # the expander heard of a new node first
            await asyncio.to_thread(self.refresh)
        offers = {device_id: self._offers.get(device_id) for device_id in request.device_ids}
        return pb.ComputeGrantsResponse(
            offered_bytes={device_id: offer for device_id, offer in offers.items() if offer is not None},
            needed_bytes={
                job_id: grants.needed_bytes(size) for job_id, size in request.requested_bytes.items()
            },
        )


@asynccontextmanager
async def running(
    listen: str, job_manager: str, token: str, bus: Bus, interval_seconds: float
) -> AsyncIterator[str]:
    with closing(Connection(job_manager, token)) as connection:
        controller = MemoryController(connection)
        async with (
            serving("mem-controller", listen, {pb: controller}, service_token_guard(token)) as address,
            in_background(
                run_on_events(bus, "mem-controller", _WAKING_EVENTS, interval_seconds, controller.refresh)
            ),
        ):
            yield address
