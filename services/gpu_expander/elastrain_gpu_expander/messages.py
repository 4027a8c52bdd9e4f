"""Between the API's messages and the policy's types."""

from elastrain import job_spec
from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.job_pb2 import Worker as WorkerMessage
from elastrain.v1.memory_controller_pb2 import ComputeGrantsRequest, ComputeGrantsResponse
from elastrain_gpu_expander.snapshot import Change, Device, Job, Node, Snapshot, User, Worker


def grants_request(snapshot: pb.Snapshot) -> ComputeGrantsRequest:
    return ComputeGrantsRequest(
        device_ids=[device.id for node in snapshot.nodes if node.online for device in node.devices],
        requested_bytes={demand.job.id: demand.job.spec.gpu_memory_bytes for demand in snapshot.jobs},
    )


def read_snapshot(snapshot: pb.Snapshot, grants: ComputeGrantsResponse) -> Snapshot:
    """Where `grants` has no word on a device or a job, its nominal size or its own request stands in."""
    users = {
        user.id: User(user.weight or 1.0, user.quota if user.HasField("quota") else None)
        for user in snapshot.users
    }
    nodes = tuple(
        Node(
            node.id,
            node.cpus,
            tuple(
                Device(d.id, d.type, grants.offered_bytes.get(d.id, d.memory_bytes or None))
                for d in node.devices
            ),
        )
        for node in snapshot.nodes
        if node.online
    )
    jobs = tuple(_job(demand, grants) for demand in snapshot.jobs)
    return Snapshot({job.user: User() for job in jobs} | users, nodes, jobs)


def _job(demand: pb.JobDemand, grants: ComputeGrantsResponse) -> Job:
    job, spec = demand.job, demand.job.spec
    return Job(
        id=job.id,
        user=job.user,
        min_workers=demand.min_workers,
        max_workers=demand.max_workers,
        logical_workers=spec.logical_workers,
        live=job_spec.is_live(spec),
        resumable=demand.resumable,
        priority=spec.priority,
        gpus=spec.gpus,
        threads=spec.threads,
        gpu_types=tuple(spec.gpu_types),
        needed_bytes=grants.needed_bytes.get(job.id, spec.gpu_memory_bytes),
        exact=spec.exact,
        device_type=demand.device_type,
        workers=tuple(
            Worker(
                worker.id, worker.node, tuple(worker.device_ids), worker.state == WorkerMessage.STATE_STOPPING
            )
            for worker in job.workers
        ),
    )


def write_plan(snapshot: pb.Snapshot, changes: dict[str, Change]) -> pb.Plan:
    """Only the changes that change something."""
    jobs = {demand.job.id: demand.job for demand in snapshot.jobs}
    plan = pb.Plan()
    for job_id, change in changes.items():
        if change.start or change.stop or change.reason != jobs[job_id].reason:
            start = [
                pb.Placement(
                    node=placement.node,
                    device_ids=[device.id for device in placement.devices],
                    grant_bytes=min((device.offered_bytes or 0 for device in placement.devices), default=0),
                )
                for placement in change.start
            ]
            plan.changes.add(
                job_id=job_id,
                etag=jobs[job_id].etag,
                start=start,
                stop_worker_ids=change.stop,
                reason=change.reason,
            )
    return plan
