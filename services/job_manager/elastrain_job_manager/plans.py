"""Checks a plan against the present. It was made from a snapshot, so parts of it may no longer hold."""

from collections import Counter
from collections.abc import Iterable, Mapping

from elastrain import job_spec, tracing
from elastrain.v1.scheduling_service_pb2 import JobChange
from elastrain_job_manager import lifecycle
from elastrain_job_manager.records import JobRecord, NodeRecord, UserRecord, WorkerState


class Bookings:
    """What jobs hold, including workers that are still on their way out."""

    def __init__(self, jobs: Iterable[JobRecord]) -> None:
        self.devices: set[str] = set()
        self.cpus: Counter[str] = Counter()
        self.devices_of_user: Counter[str] = Counter()
        for job in jobs:
            for worker in job.workers:
                self.add(job, worker.node, worker.device_ids)

    def add(self, job: JobRecord, node: str, device_ids: Iterable[str]) -> None:
        self.devices.update(device_ids)
        self.cpus[node] += job.spec.threads
        self.devices_of_user[job.user] += job.spec.gpus


def apply_change(
    job: JobRecord,
    change: JobChange,
    owner: UserRecord,
    nodes: Mapping[str, NodeRecord],
    bookings: Bookings,
    traceparent: str,
    now: float,
) -> bool:
    """Apply the whole change and return True, or apply none of it."""
    low, high = lifecycle.usable_range(job)
    if change.etag != str(job.version) or not high or (change.start and change.stop_worker_ids):
        return False
    if change.start:
        types = _device_types_if_free(job, change, nodes, bookings)
        staying = sum(worker.state != WorkerState.STOPPING for worker in job.workers)
        held = bookings.devices_of_user[job.user] + len(change.start) * job.spec.gpus
        if (
            types is None
            or job.next_state is not None
            or (job.workers and not job_spec.is_live(job.spec))
            or staying + len(change.start) > high
            or (not job.workers and len(change.start) < low)
            or (owner.quota is not None and job.spec.gpus and held > owner.quota)
            or (job.spec.exact and len(types | {job.device_type} - {""}) > 1)
        ):
            return False
        if job.spec.exact and types:
            job.device_type = types.pop()
        for placement in change.start:
            bookings.add(job, placement.node, placement.device_ids)
        # Another job's end may have woken the expander, but a worker belongs in its own job's trace.
        parent = traceparent if tracing.same_trace(traceparent, job.traceparent) else job.traceparent
        lifecycle.add_workers(job, change.start, parent, now)
    job.reason, job.queue_place = change.reason or job.reason, change.queue_place
    if change.stop_worker_ids:
        lifecycle.stop_workers(job, change.stop_worker_ids, job.reason, now)
    return True


def _device_types_if_free(
    job: JobRecord, change: JobChange, nodes: Mapping[str, NodeRecord], bookings: Bookings
) -> set[str] | None:
    types: set[str] = set()
    taken: set[str] = set()
    cpus: Counter[str] = Counter()
    for placement in change.start:
        node = nodes.get(placement.node)
        if node is None or not node.online or node.draining or len(placement.device_ids) != job.spec.gpus:
            return None
        cpus[node.name] += job.spec.threads
        if bookings.cpus[node.name] + cpus[node.name] > node.cpus:
            return None
        type_of = {device.id: device.type for device in node.devices}
        for device_id in placement.device_ids:
            if device_id not in type_of or device_id in taken or device_id in bookings.devices:
                return None
            taken.add(device_id)
            types.add(type_of[device_id])
    return types
