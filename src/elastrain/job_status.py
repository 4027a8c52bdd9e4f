"""What the SDK returns about jobs and nodes. `--json` prints these same fields."""

from dataclasses import dataclass
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain import job_spec
from elastrain.v1 import cluster_pb2, job_pb2

ENDED_STATES = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    node: str
    device: str | None
    pid: int | None
    state: str


@dataclass(frozen=True)
class Resize:
    from_workers: int
    to_workers: int
    step: int
    pause_seconds: float


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    user: str
    state: str
    reason: str
    exit_code: int | None
    error_output: str | None
    step: int
    last_step: int | None
    metrics: dict[str, float]
    weights_sha256: str | None
    seed: int | None
    workers: list[WorkerStatus]
    """Those that do the job's work now."""
    standby_workers: list[WorkerStatus]
    """Those that hold a device, but are not there yet or are on their way out."""
    data_workers: list[WorkerStatus]
    resizes: list[Resize]
    spec: dict[str, Any]
    submitted_at: str | None
    started_at: str | None
    ended_at: str | None
    queue_place: int | None
    """From 1, while it waits for devices."""
    expected_end_at: str | None
    """Of its present fit call, at its present speed."""

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES


@dataclass(frozen=True)
class Grant:
    job: str
    user: str
    memory_bytes: int


@dataclass(frozen=True)
class DeviceStatus:
    id: str
    type: str
    uuid: str | None
    memory_bytes: int | None
    grants: list[Grant]


@dataclass(frozen=True)
class NodeStatus:
    name: str
    host: str
    online: bool
    draining: bool
    cpus: int
    booked_cpus: int
    devices: list[DeviceStatus]


def job_status(job: job_pb2.Job) -> JobStatus:
    workers = [
        WorkerStatus(
            rank=worker.rank,
            node=worker.node,
            device=",".join(worker.device_ids) or None,
            pid=worker.pid or None,
            state=job_pb2.Worker.State.Name(worker.state).removeprefix("STATE_").lower(),
        )
        for worker in job.workers
    ]
    return JobStatus(
        id=job.id,
        name=job.spec.display_name,
        user=job.user,
        state=job_pb2.Job.State.Name(job.state).removeprefix("STATE_").lower(),
        reason=job.reason,
        exit_code=job.exit_code if job.HasField("exit_code") else None,
        error_output=job.error_output or None,
        step=job.step,
        last_step=job.last_step or None,
        metrics=dict(sorted(job.metrics.items())),
        weights_sha256=job.weights_sha256 or None,
        seed=job.spec.seed if job.spec.HasField("seed") else None,
        workers=[worker for worker in workers if worker.state == "running"],
        standby_workers=[worker for worker in workers if worker.state != "running"],
        data_workers=[],
        resizes=[
            Resize(each.from_workers, each.to_workers, each.step, each.pause.ToMicroseconds() / 1e6)
            for each in job.resizes
        ],
        spec=job_spec.describe(job.spec),
        submitted_at=_time(job.create_time),
        started_at=_time(job.start_time),
        ended_at=_time(job.end_time),
        queue_place=job.queue_place or None,
        expected_end_at=_time(job.expected_end_time),
    )


def node_status(node: cluster_pb2.Node) -> NodeStatus:
    devices = [
        DeviceStatus(
            id=device.id,
            type=device.type,
            uuid=device.uuid or None,
            memory_bytes=device.memory_bytes if device.HasField("memory_bytes") else None,
            grants=[Grant(grant.job_id, grant.user, grant.memory_bytes) for grant in device.grants],
        )
        for device in node.devices
    ]
    return NodeStatus(node.id, node.host, node.online, node.draining, node.cpus, node.booked_cpus, devices)


def _time(timestamp: Timestamp) -> str | None:
    return timestamp.ToJsonString() if timestamp.seconds else None
