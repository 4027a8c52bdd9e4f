"""Devices and CPUs that no job holds, now or once the workers on their way out are gone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from elastrain_gpu_expander.snapshot import Device, Job, Node, Placement, Snapshot, Worker


@dataclass(frozen=True)
class NodeRoom:
    devices: tuple[Device, ...]
    cpus: int
    busy_device_ids: frozenset[str] = frozenset()
    """Those of `devices` that a stopping worker still holds."""
    busy_cpus: int = 0


@dataclass(frozen=True)
class Claim:
    ready: list[Placement]
    """The part that can start now."""
    rest: "Room"
    device_type: str
    """Of all of its devices, for an exact job."""


@dataclass(frozen=True)
class Room:
    nodes: dict[str, Node]
    spare: dict[str, NodeRoom]

    @classmethod
    def whole(cls, cluster: Snapshot) -> "Room":
        nodes = {node.name: node for node in cluster.nodes}
        return cls(nodes, {name: NodeRoom(node.devices, node.cpus) for name, node in nodes.items()})

    @classmethod
    def left_in(cls, cluster: Snapshot) -> "Room":
        room = cls.whole(cluster)
        for job in cluster.jobs:
            for worker in job.workers:
                if spare := room.spare.get(worker.node):
                    devices = tuple(device for device in spare.devices if device.id not in worker.device_ids)
                    room.spare[worker.node] = replace(spare, devices=devices, cpus=spare.cpus - job.threads)
        for job in cluster.jobs:
            room = room.after_stopping(job, [worker for worker in job.workers if worker.stopping])
        return room

    def after_stopping(self, job: Job, workers: Iterable[Worker]) -> "Room":
        leaving = [worker for worker in workers if worker.node in self.spare]
        if not leaving:
            return self
        spare = dict(self.spare)
        for worker in leaving:
            before = spare[worker.node]
            freed = tuple(
                device for device in self.nodes[worker.node].devices if device.id in worker.device_ids
            )
            spare[worker.node] = NodeRoom(
                before.devices + freed,
                before.cpus + job.threads,
                before.busy_device_ids | set(worker.device_ids),
                before.busy_cpus + job.threads,
            )
        return Room(self.nodes, spare)

    def free_devices(self, job: Job) -> int:
        return sum(job.suits(device) for spare in self.spare.values() for device in spare.devices)

    def claim(self, job: Job, workers: int) -> Claim | None:
        """Room for that many more workers of the job, or None."""
        if job.exact and job.gpus and not job.device_type:
            types = sorted({device.type for spare in self.spare.values() for device in spare.devices})
            claims = [self.claim(replace(job, device_type=name), workers) for name in types if name]
            return max(filter(None, claims), key=lambda claim: len(claim.ready), default=None)

        spare = dict(self.spare)
        near = {worker.node for worker in job.staying}
        ready: list[Placement] = []
        for _ in range(workers):
            options = [(name, *option) for name in spare if (option := _take_one(job, spare[name]))]
            if not options:
                return None
            # Start at once if possible, stay on few nodes, and else take the node with the most room.
            name, devices, is_ready, rest = min(
                options,
                key=lambda each: (not each[2], each[0] not in near, -len(each[3].devices), -each[3].cpus),
            )
            spare[name] = rest
            near.add(name)
            if is_ready:
                ready.append(Placement(name, devices))
        return Claim(ready, Room(self.nodes, spare), job.device_type)


def _take_one(job: Job, spare: NodeRoom) -> tuple[tuple[Device, ...], bool, NodeRoom] | None:
    suitable = sorted(filter(job.suits, spare.devices), key=lambda device: device.id in spare.busy_device_ids)
    devices = tuple(suitable[: job.gpus])
    if len(devices) < job.gpus or spare.cpus < job.threads:
        return None
    has_devices = spare.busy_device_ids.isdisjoint(device.id for device in devices)
    is_ready = has_devices and spare.cpus - spare.busy_cpus >= job.threads
    rest = replace(
        spare,
        devices=tuple(device for device in spare.devices if device not in devices),
        cpus=spare.cpus - job.threads,
        busy_cpus=spare.busy_cpus if is_ready else max(spare.busy_cpus - job.threads, 0),
    )
    return devices, is_ready, rest
