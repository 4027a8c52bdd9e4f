"""Between the API's messages and the policy's types."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import NamedTuple

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base import job_spec, mounts
from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Device as DeviceMessage
from elastrain.v1.cluster_pb2 import Node as NodeMessage
from elastrain.v1.cluster_pb2 import User as UserMessage
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.job_pb2 import Worker as WorkerMessage
from elastrain.v1.memory_controller_pb2 import ComputeGrantsResponse
from elastrain_gpu_expander.model.snapshot import (
    PAUSE_SECONDS,
    START_SECONDS,
    Change,
    Device,
    Job,
    Node,
    User,
    Worker,
)
from elastrain_gpu_expander.model.throughput import Shape, Speeds, mix

_SLOT_TYPE = "CPU"
_FREEZING = (WorkerMessage.STATE_FREEZING, WorkerMessage.STATE_FROZEN)
_LEAVING = (WorkerMessage.STATE_STOPPING, *_FREEZING)


class Setting(NamedTuple):
    """All that the policy's view of a job depends on, beside its demand."""

    needed_bytes: int | None
    """None if the job takes whole devices, or the memory controller is down."""
    claim: int
    barred_nodes: frozenset[str]
    has_crowded_slots: bool
    lacks: frozenset[tuple[str, str]] = frozenset()


def seconds(time: Timestamp | Duration) -> float:
    return time.seconds + time.nanos / 1e9


def read_user(user: UserMessage) -> User:
    quota = user.quota if user.HasField("quota") else None
    is_used_up = user.budget.used_gpu_hours >= user.budget.gpu_hours
    return User(
        user.weight or 1.0, quota, user.recent_devices, user.revoked, user.budget.warning * is_used_up
    )


def read_node(node: NodeMessage, grants: ComputeGrantsResponse) -> Node:
    """Where `grants` has no word on a device, its nominal size stands in."""
    devices = tuple(_device(device, grants) for device in node.devices)
    memory = node.memory_bytes and max(node.memory_bytes - node.frozen_memory_bytes, 1)
    return Node(node.id, node.cpus, devices, node.draining, memory, node.leased, node.frozen_memory_bytes)


def has_crowded_slots(node: NodeMessage) -> bool:
    """Slots that share cores are there to try growth out, which their speeds would only forbid."""
    return sum(device.type == _SLOT_TYPE for device in node.devices) > node.cores


def lacks_of(
    nodes: Iterable[NodeMessage], needs_containers: bool, asked: Sequence[str]
) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if needs_containers and not node.container_engine:
            yield node.id, "containers"
        elif mounts.not_allowed(asked, node.mounts):
            yield node.id, "mounts"


def _device(device: DeviceMessage, grants: ComputeGrantsResponse) -> Device:
    nominal = max(device.memory_bytes - device.reserved_memory_bytes, 0) if device.memory_bytes else None
    offered, overhead = grants.offered_bytes.get(device.id, nominal), grants.overhead_bytes.get(device.id, 0)
    return Device(device.id, device.type, offered, overhead, device.memory_bytes, device.lost)


def _worker(worker: WorkerMessage, next_grant_bytes: int = 0) -> Worker:
    return Worker(
        worker.id,
        worker.node,
        tuple(worker.device_ids),
        worker.state in _LEAVING,
        worker.grant_bytes,
        worker.shared,
        next_grant_bytes,
        worker.frozen_bytes,
        worker.state in _FREEZING,
    )


def read_job(demand: pb.JobDemand, setting: Setting) -> Job:
    job, spec = demand.job, demand.job.spec
    live, held, limit = job_spec.is_live(spec), seconds(demand.held), seconds(spec.time_limit)
    measured = {
        Shape(mix(speed.device_types), speed.workers, speed.nodes): speed.step_seconds
        for speed in demand.speeds
        if speed.step_seconds > 0 and 0 < speed.nodes <= speed.workers
        if not (setting.has_crowded_slots and _SLOT_TYPE in speed.device_types)
    }
    step = max(job.step, 0)  # it is the job's own word, and one job must not stop the decision for all
    pause = median(seconds(resize.pause) for resize in job.resizes[-5:]) if job.resizes else 0.0
    next_grants = {each.worker_id: each.grant_bytes for each in demand.regrants if demand.max_workers}
    frozen = tuple(
        replace(_worker(worker), id=0, stopping=False, freezing=False) for worker in job.frozen_workers
    )
    return Job(
        id=job.id,
        user=job.user,
        min_workers=demand.min_workers,
        max_workers=demand.max_workers,
        logical_workers=spec.logical_workers,
        live=live,
        resumable=demand.resumable and not frozen,
        priority=spec.priority,
        urgent=spec.priority == JobSpec.PRIORITY_URGENT,
        gpus=spec.gpus,
        cpus=job_spec.cpus_of_worker(spec),
        memory_bytes=0 if frozen else spec.memory_bytes,  # its node has that booked already
        gpu_types=tuple(spec.gpu_types),
        needed_bytes=spec.gpu_memory_bytes if setting.needed_bytes is None else setting.needed_bytes,
        may_share=setting.needed_bytes is not None,
        auto=spec.auto_gpu_memory and setting.needed_bytes is not None,
        pinned_node=demand.pinned_node,
        barred_nodes=setting.barred_nodes.union(name for name, _ in setting.lacks),
        lacks=setting.lacks,
        exact=spec.exact,
        device_type=demand.device_type,
        other_types=tuple(demand.other_device_types),
        can_freeze=demand.can_freeze,
        frozen=frozen,
        workers=tuple(_worker(worker, next_grants.get(worker.id, 0)) for worker in job.workers),
        speeds=Speeds(measured),
        steps_done=step,
        steps_left=max(job.last_step - step, 0) if job.last_step else None,
        step_seconds=job.step_seconds,
        device_seconds=held * max(len(job.workers), demand.min_workers) * spec.gpus,
        seconds_allowed=max(limit - held, 0) if limit else None,
        # A restart's recorded pause ends when the processes exist, and so before they load anything.
        start_seconds=START_SECONDS + (0 if live else pause),
        pause_seconds=max(pause, PAUSE_SECONDS) if live and measured else PAUSE_SECONDS,
        submitted_at=seconds(job.create_time) or None,
        waiting_since=seconds(demand.wait_time),
        claim=setting.claim,
        held_since=seconds(demand.hold_time),
        # The cooldown stops a job from being resized again and again. One shrink and one growth are allowed.
        sized_at=seconds(demand.size_time) if live or len(job.resizes) >= 2 else 0.0,
        data_workers=tuple(map(_worker, job.data_workers)),
        min_data_workers=demand.min_data_workers,
        wanted_data_workers=demand.wanted_data_workers,
        wait_fraction=job.input.wait_fraction,
    )


def write_change(job_id: str, etag: str, change: Change) -> pb.JobChange:
    start = [
        pb.Placement(
            node=placement.node,
            device_ids=[device.id for device in placement.devices],
            grant_bytes=placement.grant_bytes,
            cap_bytes=placement.cap_bytes,
            shared=placement.shared,
        )
        for placement in change.start
    ]
    return pb.JobChange(
        job_id=job_id,
        etag=etag,
        start=start,
        stop_worker_ids=change.stop,
        eviction=change.is_eviction,
        freeze=change.freezes,
        reason=change.reason,
        queue_place=change.queue_place,
        regrants=[pb.Regrant(**asdict(regrant)) for regrant in change.regrants],
        start_data_workers=change.start_data_workers,
        stop_data_worker_ids=change.stop_data_workers,
    )
