"""Checks a plan against the present. It was made from a snapshot, so parts of it may no longer hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from elastrain.base import job_spec, mounts, tracing
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.event_pb2 import Event
from elastrain.v1.scheduling_service_pb2 import JobChange, Placement
from elastrain_job_manager.domain import budgets, freezing, lifecycle, mixing
from elastrain_job_manager.domain.records import (
    JobRecord,
    NodeRecord,
    State,
    UserRecord,
    WorkerRecord,
    staying,
)
from elastrain_job_manager.domain.stopping import warn

_ROUNDING = 1e-6


class Bookings:
    """What jobs hold, including workers that are still on their way out."""

    def __init__(self, jobs: Iterable[JobRecord]) -> None:
        self.holders: defaultdict[str, list[WorkerRecord]] = defaultdict(list)
        self.cpus: Counter[str] = Counter()
        self.memory_bytes: Counter[str] = Counter()
        self.frozen_bytes: Counter[str] = Counter()
        self.devices_of_user: defaultdict[str, float] = defaultdict(float)
        for job in jobs:
            for worker in job.everyone:
                self.add(job, worker)

    def add(self, job: JobRecord, worker: WorkerRecord) -> None:
        if job.frozen_at is not None:
            self.memory_bytes[worker.node] += worker.frozen_bytes
            self.frozen_bytes[worker.node] += worker.frozen_bytes
            return
        if worker.is_data_worker:
            self.cpus[worker.node] += 1
            return
        for device_id in worker.device_ids:
            self.holders[device_id].append(worker)
        self.cpus[worker.node] += job_spec.cpus_of_worker(job.spec)
        self.memory_bytes[worker.node] += job.spec.memory_bytes
        if not job.pinned_node:  # a leased VM is paid for, and is nobody's share
            self.devices_of_user[job.user] += worker.devices_held

    def has_room(self, device: Device, placement: Placement) -> bool:
        holders = self.holders.get(device.id, [])
        if device.lost or not placement.shared:
            return not (device.lost or holders)
        granted = sum(holder.grant_bytes for holder in holders) + placement.grant_bytes
        is_within = (
            placement.grant_bytes > 0 and granted <= device.memory_bytes - device.reserved_memory_bytes
        )
        return is_within and all(holder.shared for holder in holders)


def apply_change(
    job: JobRecord,
    change: JobChange,
    owner: UserRecord,
    nodes: Mapping[str, NodeRecord],
    bookings: Bookings,
    traceparent: str,
    now: float,
) -> bool:
    """Apply the change and return True, or apply none of it. Data workers that no longer fit are left out."""
    kinds = [bool(change.start), bool(change.stop_worker_ids), bool(change.regrants)]
    if change.etag != str(job.version) or not lifecycle.usable_range(job)[1] or sum(kinds) > 1:
        return False
    if any(kinds) and any(worker.successor for worker in job.workers):
        return False
    if _loses_work(job, change) and not change.eviction:
        return False
    # Another job's end may have woken the expander, but a worker belongs in its own job's trace.
    parent = traceparent if tracing.same_trace(traceparent, job.traceparent) else job.traceparent
    if change.freeze and not (
        change.eviction and change.stop_worker_ids and freezing.is_worth_asking(job, now)
    ):
        return False
    if change.start and job.frozen_as:
        if not _thaw(job, change, owner, nodes, bookings, now):
            return False
    elif change.start and not _start(job, change, owner, nodes, bookings, parent, now):
        return False
    if change.regrants and not _regrant(job, change, nodes, now):
        return False
    job.reason, job.queue_place = change.reason or job.reason, change.queue_place
    if change.stop_worker_ids:
        job.announce(Event.TYPE_JOB_CHANGED, job.reason)
        if change.freeze:
            freezing.freeze(job, State.QUEUED, job.reason, now)
            return True
        lifecycle.stop_workers(job, change.stop_worker_ids, job.reason, now)
    _change_data_workers(job, change, owner, nodes, bookings, parent, now)
    return True


def _loses_work(job: JobRecord, change: JobChange) -> bool:
    """A live job goes on as long as its chief does. A restart job stops whole."""
    stopped = [worker for worker in staying(job.workers) if worker.id in change.stop_worker_ids]
    stops_whole = any(worker.is_chief or not job_spec.is_live(job.spec) for worker in stopped)
    return stops_whole and not lifecycle.can_be_suspended(job)


def _start(
    job: JobRecord,
    change: JobChange,
    owner: UserRecord,
    nodes: Mapping[str, NodeRecord],
    bookings: Bookings,
    traceparent: str,
    now: float,
) -> bool:
    def share_of(placement: Placement) -> float:
        node = nodes[placement.node]
        return _share(placement.grant_bytes, node, placement.device_ids) if placement.shared else 1.0

    low, high = lifecycle.usable_range(job)
    types = _device_types_if_free(job, change, owner, nodes, bookings)
    if types is None:
        return False
    held = bookings.devices_of_user[job.user] + job.spec.gpus * sum(map(share_of, change.start))
    is_over_quota = owner.quota is not None and job.spec.gpus and held > owner.quota + _ROUNDING
    if (
        job.next_state is not None
        or (job.workers and not job_spec.is_live(job.spec))
        or len(staying(job.workers)) + len(change.start) > high
        or (not job.workers and (len(change.start) < low or owner.token_hash is None))
        or (is_over_quota and not job.pinned_node)
        or (job.spec.exact and not _stays_exact(job, types))
        or budgets.holds_back(owner, job)
    ):
        return False
    if job.spec.exact and types:
        job.device_type = job.device_type or types.pop()
    lifecycle.add_workers(job, change.start, traceparent, now, share_of)
    for worker in job.workers[-len(change.start) :]:
        bookings.add(job, worker)
    return True


def _stays_exact(job: JobRecord, types: set[str]) -> bool:
    return all(mixing.may_add(job, each) for each in types) if job.device_type else len(types) < 2


def _thaw(
    job: JobRecord,
    change: JobChange,
    owner: UserRecord,
    nodes: Mapping[str, NodeRecord],
    bookings: Bookings,
    now: float,
) -> bool:
    """On a draining node too, since it can end nowhere else. Its host memory is booked already."""
    workers = job.frozen_workers
    if sorted((w.node, w.device_ids) for w in workers) != sorted(
        (each.node, list(each.device_ids)) for each in change.start
    ):
        return False
    held = bookings.devices_of_user[job.user] + sum(worker.devices_held for worker in workers)
    if owner.quota is not None and job.spec.gpus and held > owner.quota + _ROUNDING:
        return False
    for worker in workers:
        if (node := nodes.get(worker.node)) is None or not node.online:
            return False
        cpus = sum(job_spec.cpus_of_worker(job.spec) for each in workers if each.node == node.name)
        grant = Placement(grant_bytes=worker.grant_bytes, shared=worker.shared)
        devices = (device for device in node.devices if device.id in worker.device_ids)
        if bookings.cpus[node.name] + cpus > node.cpus or not all(
            bookings.has_room(d, grant) for d in devices
        ):
            return False
    freezing.thaw(job, now)
    for worker in workers:
        bookings.memory_bytes[worker.node] -= worker.frozen_bytes
        bookings.add(job, worker)
    return True


def _device_types_if_free(
    job: JobRecord, change: JobChange, owner: UserRecord, nodes: Mapping[str, NodeRecord], bookings: Bookings
) -> set[str] | None:
    types: set[str] = set()
    taken = {device_id for worker in job.workers for device_id in worker.device_ids}
    added: Counter[str] = Counter()
    for placement in change.start:
        node = nodes.get(placement.node)
        if node is None or not _is_open_to(job, owner, node) or len(placement.device_ids) != job.spec.gpus:
            return None
        added[node.name] += 1
        cpus = bookings.cpus[node.name] + added[node.name] * job_spec.cpus_of_worker(job.spec)
        memory = bookings.memory_bytes[node.name] + added[node.name] * job.spec.memory_bytes
        if cpus > node.cpus or (job.spec.memory_bytes and 0 < node.memory_bytes < memory):
            return None
        devices = {device.id: device for device in node.devices}
        for device_id in placement.device_ids:
            if (
                device_id not in devices
                or device_id in taken
                or not bookings.has_room(devices[device_id], placement)
            ):
                return None
            taken.add(device_id)
            types.add(devices[device_id].type)
    return types


def _regrant(job: JobRecord, change: JobChange, nodes: Mapping[str, NodeRecord], now: float) -> bool:
    by_id = {worker.id: worker for worker in staying(job.workers)}
    if job.next_state or not (job_spec.is_live(job.spec) and lifecycle.can_be_suspended(job)):
        return False
    for each in change.regrants:
        if each.worker_id not in by_id or not 0 < each.grant_bytes < by_id[each.worker_id].grant_bytes:
            return False
    for each in change.regrants:
        worker = by_id[each.worker_id]
        lifecycle.regrant(
            job, worker, each, _share(each.grant_bytes, nodes[worker.node], worker.device_ids), now
        )
    return True


def _change_data_workers(
    job: JobRecord,
    change: JobChange,
    owner: UserRecord,
    nodes: Mapping[str, NodeRecord],
    bookings: Bookings,
    traceparent: str,
    now: float,
) -> None:
    for worker in job.data_workers:
        if worker.id in change.stop_data_worker_ids:
            warn(job, worker, now)
    for node in filter(None, map(nodes.get, change.start_data_workers)):
        is_wanted = len(staying(job.data_workers)) < lifecycle.data_worker_range(job)[1]
        if is_wanted and _is_open_to(job, owner, node) and bookings.cpus[node.name] < node.cpus:
            lifecycle.add_data_worker(job, node.name, traceparent, now)
            bookings.add(job, job.data_workers[-1])


def _is_open_to(job: JobRecord, owner: UserRecord, node: NodeRecord) -> bool:
    if (job.spec.image and not node.container_engine) or mounts.not_allowed(job.spec.mounts, node.mounts):
        return False
    is_allowed = node.name == job.pinned_node if job.pinned_node else not node.leased
    return is_allowed and node.online and not node.draining and (owner.admin or not node.admins_only)


def _share(grant_bytes: int, node: NodeRecord, device_ids: Iterable[str]) -> float:
    sizes = [device.memory_bytes for device in node.devices if device.id in device_ids]
    return grant_bytes / min(sizes) if sizes and all(sizes) else 1.0
