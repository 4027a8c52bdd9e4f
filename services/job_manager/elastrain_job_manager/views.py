"""Records as the API shows them."""

from collections.abc import Iterable, Sequence

from elastrain.v1.cluster_pb2 import Grant, Node, User
from elastrain.v1.job_pb2 import Job, Worker
from elastrain_job_manager import pace
from elastrain_job_manager.plans import Bookings
from elastrain_job_manager.records import JobRecord, NodeRecord, State, UserRecord, WorkerState

_PRIVATE_SPEC_FIELDS = ("shell_command", "argv", "env", "workdir_digest", "requirements", "seed")


def public_job(record: JobRecord) -> Job:
    """What every user and every service may see."""
    job = Job(
        name=f"jobs/{record.id}",
        id=str(record.id),
        user=record.user,
        spec=record.spec,
        state=Job.State.Value(f"STATE_{record.state.upper()}"),
        reason=record.reason,
        exit_code=record.exit_code if record.next_state is None else None,
        step=record.step,
        last_step=record.last_step,
        etag=str(record.version),
        queue_place=record.queue_place,
    )
    for name in _PRIVATE_SPEC_FIELDS:
        job.spec.ClearField(name)  # type: ignore[arg-type]
    by_rank = sorted(record.workers, key=lambda each: (each.rank, each.state != WorkerState.RUNNING, each.id))
    for rank, worker in enumerate(by_rank):
        job.workers.add(
            id=worker.id,
            rank=rank,
            state=Worker.State.Value(f"STATE_{worker.state.upper()}"),
            node=worker.node,
            device_ids=worker.device_ids,
            pid=worker.pid,
            grant_bytes=worker.grant_bytes,
        )
    for resize in record.resizes:
        shown = job.resizes.add(
            from_workers=resize["from_workers"], to_workers=resize["to_workers"], step=resize["step"]
        )
        shown.pause.FromMicroseconds(round(resize["pause"] * 1e6))
    for timestamp, seconds in [
        (job.create_time, record.created_at),
        (job.start_time, record.started_at),
        (job.end_time, record.ended_at),
        (job.expected_end_time, pace.expected_end(record)),
    ]:
        if seconds is not None:
            timestamp.FromMilliseconds(round(seconds * 1000))
    return job


def owners_job(record: JobRecord) -> Job:
    """With the parts that tell of the job's code, environment or results."""
    job = public_job(record)
    job.spec.CopyFrom(record.spec)
    job.metrics.update({name: float(value) for name, value in record.metrics.items()})
    job.weights_sha256 = record.weights_sha256
    job.error_output = record.error_output
    if record.state == State.QUEUED and record.workers and record.next_state is None:
        job.reason = f"Starting on {record.workers[0].node}."
    elif record.worker_limit_reason and record.state == State.SUCCEEDED:
        job.reason = f"{record.reason} {record.worker_limit_reason}"
    elif record.worker_limit_reason and record.next_state is None:
        job.reason = record.worker_limit_reason
    elif record.state == State.FAILED and record.error_output.strip():
        job.reason = f"{record.reason} Its last line: {last_line(record.error_output)[:200]}"
    return job


def last_line(output: str) -> str:
    return output.strip().splitlines()[-1].strip()


def nodes_with_grants(records: Iterable[NodeRecord], jobs: Sequence[JobRecord]) -> list[Node]:
    cpus = Bookings(jobs).cpus
    nodes = [
        Node(
            name=f"nodes/{record.name}",
            id=record.name,
            host=record.host,
            cpus=record.cpus,
            devices=record.devices,
            online=record.online,
            booked_cpus=cpus[record.name],
            cores=record.cores,
            draining=record.draining,
        )
        for record in records
    ]
    devices = {device.id: device for node in nodes for device in node.devices}
    for job in jobs:
        for worker in job.workers:
            for device_id in devices.keys() & worker.device_ids:
                grant = Grant(job_id=str(job.id), user=job.user, memory_bytes=worker.grant_bytes)
                devices[device_id].grants.append(grant)
    return nodes


def user(record: UserRecord) -> User:
    return User(
        name=f"users/{record.name}",
        id=record.name,
        admin=record.admin,
        quota=record.quota,
        weight=record.weight,
        revoked=record.token_hash is None,
        recent_devices=record.recent_devices,
    )
