"""What the SDK returns about jobs and nodes. `--json` prints these same fields."""

from dataclasses import dataclass, field
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base import interactive, job_spec
from elastrain.v1 import cluster_pb2, job_pb2

ENDED_STATES = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    node: str
    device: str | None
    pid: int | None
    state: str
    grant_bytes: int | None = None
    """On each of its devices."""
    shared: bool = False


@dataclass(frozen=True)
class Resize:
    from_workers: int
    to_workers: int
    step: int
    pause_seconds: float


@dataclass(frozen=True)
class Provenance:
    """What a job's result came from, beside its seed and its settings."""

    git_commit: str | None = None
    git_branch: str | None = None
    git_clean: bool | None = None
    code_sha256: str | None = None
    """Over all the files that it was given."""
    devices: list[str] = field(default_factory=list)
    """The types that it has run on."""
    libraries: dict[str, str] = field(default_factory=dict)
    """Empty in a list of jobs."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each, the `jobs` that it came from and the `sha256` of its files."""
    rerun_of: str | None = None
    from_checkpoint: bool = False
    image_digest: str | None = None
    """Of the image that all its workers get. For one that has none, its id."""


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
    sweep: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    step_seconds: float | None = None
    input_cut: str | None = None
    """Where its input pipeline is cut, or what prevented that."""
    input_wait: float | None = None
    """The share of their time that its workers wait for batches."""
    standby_data_workers: list[WorkerStatus] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    idle_since: str | None = None
    files_expired: bool = False
    files_removal: str | None = None
    """Why its files were deleted."""
    run: int = 1
    """It rises when the job starts again from the top, with empty folders."""
    held: bool = False
    """The cluster has paused it, for the cause in `reason`."""
    inexact_since_step: int | None = None
    """None while the job is exact."""
    inexact_resume_reason: str | None = None
    """Why only an inexact resume could follow a pause."""
    queued_at: str | None = None
    """When it last entered the queue, while it is there."""
    pause_loses_work: bool = False
    pause_requested: bool = False
    """It saves a checkpoint or is being frozen, and is then paused."""
    checkpoint_error: str | None = None
    """Why its latest checkpoint could not be saved."""
    out_of_time: bool = False
    """It failed at its time limit, and can be resumed with a longer one."""
    silent_nodes: list[str] = field(default_factory=list)
    """Nodes that fell silent while they ran it, where a copy may live on."""
    tags: list[str] = field(default_factory=list)
    stopped_early: bool = False
    """Its search cancelled it, because other trials did better."""
    provenance: Provenance = field(default_factory=Provenance)
    interactive: str | None = None
    """`shell` or `notebook`."""
    idle_pause_at: str | None = None
    """When an idle shell or notebook will be paused, unless it is used before."""
    expected_start: str | None = None
    """If no other job is submitted. None for a waiting job whose start cannot be known; `reason` says why."""
    stop_loses_work: bool = False
    """It has processes, and could not resume if they were ended."""
    frozen_workers: list[WorkerStatus] = field(default_factory=list)
    """They stand still, hold host memory and no device, and go on where they were."""

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES


@dataclass(frozen=True)
class Grant:
    job: str
    user: str
    memory_bytes: int
    shared: bool = False
    used_bytes: int | None = None
    idle: bool = False


@dataclass(frozen=True)
class DeviceStatus:
    id: str
    type: str
    uuid: str | None
    memory_bytes: int | None
    grants: list[Grant]
    granted_bytes: int = 0
    used_bytes: int | None = None
    """By this cluster's jobs."""
    foreign_bytes: int | None = None
    free_bytes: int | None = None
    """That no process holds, whether it is granted or not."""
    utilization: float | None = None
    lost: bool = False


@dataclass(frozen=True)
class NodeStatus:
    name: str
    host: str
    online: bool
    draining: bool
    cpus: int
    booked_cpus: int
    devices: list[DeviceStatus]
    memory_bytes: int | None = None
    booked_memory_bytes: int = 0
    leased: bool = False
    admins_only: bool = False
    drain_reason: str | None = None
    container_engine: str | None = None
    mounts: list[str] = field(default_factory=list)
    """The folders that jobs may mount."""
    has_cgroups: bool = False
    """It holds plain processes to their `cpus` and `memory`."""
    frozen_jobs: list[str] = field(default_factory=list)


def refusal_to_pause(job_id: str, obstacle: str) -> str:
    """`obstacle` is a clause that says why it cannot be frozen."""
    return (
        f"Job {job_id} was not paused, since that would lose its work: it takes no checkpoints now, has "
        "saved nothing in $ELASTRAIN_CHECKPOINT_DIR, and is not marked resumable. Nor can it be frozen, "
        f"because {obstacle}. With --force it stops anyway, and a resume starts it from the top."
    )


def job_status(job: job_pb2.Job) -> JobStatus:
    workers, data_workers = list(map(_worker, job.workers)), list(map(_worker, job.data_workers))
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
        data_workers=[worker for worker in data_workers if worker.state == "running"],
        standby_data_workers=[worker for worker in data_workers if worker.state != "running"],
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
        sweep=job.sweep_id or None,
        parameters=dict(sorted(job.spec.parameters.items())),
        step_seconds=job.step_seconds or None,
        input_cut=job.input.cut or None,
        input_wait=job.input.wait_fraction if job.HasField("input") else None,
        peak_memory_bytes=job.memory_use.peak_bytes or None,
        idle_since=_time(job.idle_time),
        files_expired=job.files_expired,
        files_removal=job.files_removal or None,
        run=job.run,
        held=job.held,
        inexact_since_step=_if_set(job, "inexact_since_step"),
        inexact_resume_reason=job.inexact_resume_reason or None,
        queued_at=_time(job.queue_time),
        pause_loses_work=job.pause_loses_work,
        pause_requested=job.pause_requested,
        checkpoint_error=job.checkpoint_error or None,
        out_of_time=job.out_of_time,
        silent_nodes=list(job.silent_nodes),
        tags=list(job.spec.tags),
        stopped_early=job.stopped_early,
        provenance=_provenance(job),
        interactive=interactive.kind_of(job.spec) or None,
        idle_pause_at=_time(job.idle_pause_time),
        expected_start=_time(job.expected_start_time),
        stop_loses_work=job.stop_loses_work,
        frozen_workers=list(map(_worker, job.frozen_workers)),
    )


def _provenance(job: job_pb2.Job) -> Provenance:
    git, known = job.spec.git, job.provenance
    return Provenance(
        git_commit=git.commit or None,
        git_branch=git.branch or None,
        git_clean=_if_set(git, "clean"),
        code_sha256=job.spec.workdir_digest or None,
        devices=list(known.device_types),
        libraries=dict(sorted(known.libraries.items())),
        inputs={
            name: {"jobs": list(origin.job_ids), "sha256": origin.digest}
            for name, origin in sorted(known.inputs.items())
        },
        rerun_of=known.rerun_of or None,
        from_checkpoint=known.from_checkpoint,
        image_digest=known.image.digest or known.image.id or None,
    )


def _worker(worker: job_pb2.Worker) -> WorkerStatus:
    return WorkerStatus(
        rank=worker.rank,
        node=worker.node,
        device=",".join(worker.device_ids) or None,
        pid=worker.pid or None,
        state=job_pb2.Worker.State.Name(worker.state).removeprefix("STATE_").lower(),
        grant_bytes=worker.grant_bytes or None,
        shared=worker.shared,
    )


def node_status(node: cluster_pb2.Node) -> NodeStatus:
    return NodeStatus(
        name=node.id,
        host=node.host,
        online=node.online,
        draining=node.draining,
        cpus=node.cpus,
        booked_cpus=node.booked_cpus,
        devices=list(map(_device, node.devices)),
        memory_bytes=node.memory_bytes or None,
        booked_memory_bytes=node.booked_memory_bytes,
        leased=node.leased,
        admins_only=node.admins_only,
        drain_reason=node.drain_reason or None,
        container_engine=node.container_engine or None,
        mounts=list(node.mounts),
        has_cgroups=node.has_cgroups,
        frozen_jobs=list(node.frozen_job_ids),
    )


def _device(device: cluster_pb2.Device) -> DeviceStatus:
    return DeviceStatus(
        id=device.id,
        type=device.type,
        uuid=device.uuid or None,
        memory_bytes=_if_set(device, "memory_bytes"),
        grants=[
            Grant(
                each.job_id, each.user, each.memory_bytes, each.shared, _if_set(each, "used_bytes"), each.idle
            )
            for each in device.grants
        ],
        granted_bytes=sum(grant.memory_bytes for grant in device.grants),
        used_bytes=_if_set(device.sample, "used_bytes"),
        foreign_bytes=_if_set(device.sample, "foreign_bytes"),
        free_bytes=_if_set(device.sample, "free_bytes"),
        utilization=_if_set(device.sample, "utilization"),
        lost=device.lost,
    )


def _if_set(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _time(timestamp: Timestamp) -> str | None:
    return timestamp.ToJsonString() if timestamp.seconds else None
