"""Follows the devices' samples, and answers the expander."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from elastrain.base.rpc.connection import Connection
from elastrain.v1 import memory_controller_pb2 as pb
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.event_pb2 import Event
from elastrain.v1.scheduling_service_pb2 import GetSnapshotRequest
from elastrain.v1.scheduling_service_pb2_grpc import SchedulingServiceStub
from elastrain_kit.bus import Bus, Delivery, in_background, run_on_events
from elastrain_kit.rpc_server import service_token_guard, serving
from elastrain_mem_controller import grants
from elastrain_mem_controller.foreign import ForeignMemory

_WAKING_EVENTS = {Event.TYPE_NODE_JOINED, Event.TYPE_NODE_LOST}
_FRESH_SECONDS = 2.0


class MemoryController:
    def __init__(self, job_manager: Connection, overheads: grants.Overheads) -> None:
        self._scheduling = SchedulingServiceStub(job_manager.channel)
        self._overheads = overheads
        self._devices: dict[str, Device] = {}
        self._foreign = ForeignMemory()
        self._refreshed_at = 0.0

    def refresh(self) -> None:
        nodes = self._scheduling.GetSnapshot(GetSnapshotRequest(nodes_only=True)).nodes
        self._devices = {device.id: device for node in nodes if node.online for device in node.devices}
        self._refreshed_at = time.monotonic()
        for device in self._devices.values():
            self._foreign.note(device.id, device.sample.foreign_bytes, self._refreshed_at)

    def hear(self, delivery: Delivery) -> None:
        if time.time() - delivery.event.create_time.seconds < 60:  # not from the backlog of a restart
            for sample in delivery.event.samples:
                self._foreign.note(sample.device_id, sample.foreign_bytes, time.monotonic())

    async def ComputeGrants(
        self, request: pb.ComputeGrantsRequest, caller: object
    ) -> pb.ComputeGrantsResponse:
        is_stale = time.monotonic() - self._refreshed_at > _FRESH_SECONDS  # events can be lost
        if is_stale or not self._devices.keys() >= set(request.device_ids):
            await asyncio.to_thread(self.refresh)
        reply = pb.ComputeGrantsResponse()
        for device in filter(None, map(self._devices.get, request.device_ids)):
            offer = grants.offered_bytes(device, self._foreign.bytes_on(device.id, time.monotonic()))
            if offer is not None:
                reply.offered_bytes[device.id] = offer
                reply.overhead_bytes[device.id] = self._overheads.of(device)
        offers = set(reply.offered_bytes.values())
        reply.needed_bytes.update({job_id: max(size, 0) for job_id, size in request.requested_bytes.items()})
        reply.needed_bytes.update(
            {job_id: grants.learnt_need(use, offers) for job_id, use in request.learnt.items()}
        )
        return reply


@asynccontextmanager
async def running(
    listen: str,
    job_manager: str,
    token: str,
    bus: Bus,
    interval_seconds: float,
    overhead_bytes: int | None = None,
) -> AsyncIterator[str]:
    overheads = grants.Overheads(overhead_bytes, overhead_bytes) if overhead_bytes else grants.Overheads()
    with closing(Connection(job_manager, token)) as connection:
        controller = MemoryController(connection, overheads)
        async with (
            serving("mem-controller", listen, {pb: controller}, service_token_guard(token)) as address,
            in_background(
                run_on_events(bus, "mem-controller", _WAKING_EVENTS, interval_seconds, controller.refresh),
                bus.listen("mem-controller-samples", controller.hear),
            ),
        ):
            yield address
