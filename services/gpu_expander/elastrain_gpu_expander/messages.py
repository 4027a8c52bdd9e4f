"""Between the API's messages and the policy's types."""

from collections.abc import Mapping
from dataclasses import asdict
from statistics import median
from types import MappingProxyType

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from elastrain import job_spec
from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.cluster_pb2 import Device as DeviceMessage
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.job_pb2 import Worker as WorkerMessage
from elastrain.v1.memory_controller_pb2 import ComputeGrantsRequest, ComputeGrantsResponse
from elastrain_gpu_expander.snapshot import Change, Device, Job, Node, Snapshot, User, Worker
from elastrain_gpu_expander.speeds import Shape, Speeds, mix

_SLOT_TYPE = "CPU"


def seconds(time: Timestamp | Duration) -> float:
    return time.seconds + time.nanos / 1e9


def completed(snapshot: pb.Snapshot, earlier: pb.Snapshot) -> pb.Snapshot:
    """A partial snapshot, with the jobs that have not changed since the `earlier` one."""
    if not snapshot.partial:
        return snapshot
    jobs = {demand.job.id: demand for each in (earlier, snapshot) for demand in each.jobs}
    return pb.Snapshot(
        users=snapshot.users,
        nodes=snapshot.nodes,
        jobs=[jobs[job_id] for job_id in sorted(jobs.keys() - set(snapshot.gone_job_ids), key=int)],
        read_time=snapshot.read_time,
        cursor=snapshot.cursor,
    )


def grants_request(snapshot: pb.Snapshot) -> ComputeGrantsRequest:
    jobs = [demand.job for demand in snapshot.jobs]
    return ComputeGrantsRequest(
        device_ids=[device.id for node in snapshot.nodes if node.online for device in node.devices],
        requested_bytes={job.id: job.spec.gpu_memory_bytes for job in jobs},
        learnt={job.id: job.memory_use for job in jobs if job.spec.auto_gpu_memory},
    )


def read_snapshot(
    snapshot: pb.Snapshot,
    grants: ComputeGrantsResponse,
    *,
    claims: Mapping[str, int] = MappingProxyType({}),
    pack: bool = False,
    jobs_per_card: int = 4,
) -> Snapshot:
    """Where `grants` has no word on a device or a job, its nominal size or its own request stands in."""
    users = {
        user.id: User(
            user.weight or 1.0,
            user.quota if user.HasField("quota") else None,
            user.recent_devices,
            user.revoked,
        )
        for user in snapshot.users
    }
    nodes = tuple(
        Node(
            node.id,
            node.cpus,
            tuple(_device(device, grants) for device in node.devices),
            node.draining,
            node.memory_bytes,
            node.leased,
        )
        for node in snapshot.nodes
        if node.online
    )
    # Slots that share cores are there to try growth out, which their speeds would only forbid.
    has_crowded_slots = any(
        sum(device.type == _SLOT_TYPE for device in node.devices) > node.cores
        for node in snapshot.nodes
        if node.online
    )
    for_admins = frozenset(node.id for node in snapshot.nodes if node.online and node.admins_only)
    barred = {user.id: frozenset() if user.admin else for_admins for user in snapshot.users}
    jobs = tuple(
        _job(
            demand,
            grants,
            has_crowded_slots,
            claims.get(demand.job.id, 0),
            barred.get(demand.job.user, for_admins),
        )
        for demand in snapshot.jobs
    )
    return Snapshot({job.user: User() for job in jobs} | users, nodes, jobs, pack, jobs_per_card)


def _device(device: DeviceMessage, grants: ComputeGrantsResponse) -> Device:
    nominal = max(device.memory_bytes - device.reserved_memory_bytes, 0) if device.memory_bytes else None
    offered, overhead = grants.offered_bytes.get(device.id, nominal), grants.overhead_bytes.get(device.id, 0)
    return Device(device.id, device.type, offered, overhead, device.memory_bytes, device.lost)


def _worker(worker: WorkerMessage, next_grant_bytes: int = 0) -> Worker:
    return Worker(
        worker.id,
        worker.node,
        tuple(worker.device_ids),
        worker.state == WorkerMessage.STATE_STOPPING,
        worker.grant_bytes,
        worker.shared,
        next_grant_bytes,
    )


def _job(
    demand: pb.JobDemand,
    grants: ComputeGrantsResponse,
    has_crowded_slots: bool,
    claim: int,
    barred_nodes: frozenset[str],
) -> Job:
    job, spec = demand.job, demand.job.spec
    live, held, limit = job_spec.is_live(spec), seconds(demand.held), seconds(spec.time_limit)
    measured = {
        Shape(mix(speed.device_types), speed.workers, speed.nodes): speed.step_seconds
        for speed in demand.speeds
        if not (has_crowded_slots and _SLOT_TYPE in speed.device_types)
    }
    pause = median(seconds(resize.pause) for resize in job.resizes[-5:]) if job.resizes else 0.0
    has_controller = bool(grants.needed_bytes)
    next_grants = {each.worker_id: each.grant_bytes for each in demand.regrants if demand.max_workers}
    return Job(
        id=job.id,
        user=job.user,
        min_workers=demand.min_workers,
        max_workers=demand.max_workers,
        logical_workers=spec.logical_workers,
        live=live,
        resumable=demand.resumable,
        priority=spec.priority,
        urgent=spec.priority == JobSpec.PRIORITY_URGENT,
        gpus=spec.gpus,
        cpus=job_spec.cpus_of_worker(spec),
        memory_bytes=spec.memory_bytes,
        gpu_types=tuple(spec.gpu_types),
        needed_bytes=grants.needed_bytes.get(job.id, spec.gpu_memory_bytes),
        may_share=has_controller,
        auto=spec.auto_gpu_memory and has_controller,
        pinned_node=demand.pinned_node,
        barred_nodes=barred_nodes,
        exact=spec.exact,
        device_type=demand.device_type,
        workers=tuple(_worker(worker, next_grants.get(worker.id, 0)) for worker in job.workers),
        speeds=Speeds(measured),
        steps_done=job.step,
        steps_left=max(job.last_step - job.step, 0) if job.last_step else None,
        device_seconds=held * max(len(job.workers), demand.min_workers) * spec.gpus,
        seconds_allowed=max(limit - held, 0) if limit else None,
        # A restart's recorded pause ends when the processes exist, and so before they load anything.
        start_seconds=Job.start_seconds + (0 if live else pause),
        pause_seconds=max(pause, Job.pause_seconds) if live and measured else Job.pause_seconds,
        waiting_since=seconds(demand.wait_time),
        claim=claim,
        held_since=seconds(demand.hold_time),
        # Rests are against thrashing, which one shrink and one growth are not.
        sized_at=seconds(demand.size_time) if live or len(job.resizes) >= 2 else 0.0,
        data_workers=tuple(map(_worker, job.data_workers)),
        min_data_workers=demand.min_data_workers,
        wanted_data_workers=demand.wanted_data_workers,
        wait_fraction=job.input.wait_fraction,
    )


def _is_near(told: int, place: int) -> bool:
    """Exact up to 49, and within 10% beyond. Otherwise each start would rewrite every job in a long queue."""
    return abs(place - told) <= (place // 10 if place >= 50 else 0)


def write_plan(snapshot: pb.Snapshot, changes: dict[str, Change]) -> pb.Plan:
    """Only the changes that change something."""
    jobs = {demand.job.id: demand.job for demand in snapshot.jobs}
    plan = pb.Plan()
    for job_id, change in changes.items():
        job = jobs[job_id]
        is_told = change.reason in ("", job.reason) and _is_near(job.queue_place, change.queue_place)
        if change.acts or not is_told:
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
            plan.changes.add(
                job_id=job_id,
                etag=job.etag,
                start=start,
                stop_worker_ids=change.stop,
                eviction=change.is_eviction,
                reason=change.reason,
                queue_place=change.queue_place,
                regrants=[pb.Regrant(**asdict(regrant)) for regrant in change.regrants],
                start_data_workers=change.start_data_workers,
                stop_data_worker_ids=change.stop_data_workers,
            )
    return plan
