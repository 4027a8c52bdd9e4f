"""From a plan to what can be done now. The rest follows in later decisions, as stopping workers go."""

from collections import defaultdict

from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.snapshot import Change, Job, Placement, Worker
from elastrain_gpu_expander.placement.plan import Plan


def changes_now(plan: Plan) -> dict[str, Change]:
    """Stops, and those starts whose room and quota nobody still holds. They are added to the occupancy."""
    index, occupancy = plan.index, plan.index.occupancy
    occupied: defaultdict[str, float] = defaultdict(float)
    for job in occupancy.jobs.values():
        if job.workers:
            occupied[job.user] += index.portion_of(job.workers)
    changes = {job.id: Change() for job in index.cluster.jobs if job.id in index.far_back}
    for job in index.jobs:
        planned = plan.planned[job.id]
        if plan.is_untouched(job) or job.is_being_tightened:
            changes[job.id] = Change()
            continue
        kept = {worker.id for worker in planned}
        change = changes[job.id] = Change(stop=[worker.id for worker in job.staying if worker.id not in kept])
        change.is_eviction = bool(change.stop) and job.id in plan.evicted
        change.freezes = job.id in plan.frozen and len(change.stop) == len(job.staying)
        if 0 not in kept or change.stop or (job.workers and not job.staying):
            continue
        ready = []
        for worker in planned[len(job.staying) :]:
            portion = index.portion(worker)
            in_quota = not portion or occupied[job.user] + portion <= index.quota(job.user) + ROUNDING
            if in_quota and _has_room_now(plan, job, worker):
                ready.append(worker)
                occupancy.add(job, worker)
                occupied[job.user] += portion
        if job.staying or len(ready) >= (job.min_workers if job.live else len(planned)):
            change.start = [_placement(index, job, worker) for worker in ready]
        else:
            for worker in ready:
                occupancy.remove(job, worker)
                occupied[job.user] -= index.portion(worker)
    return changes


def _has_room_now(plan: Plan, job: Job, worker: Worker) -> bool:
    index, node = plan.index, plan.free.nodes[worker.node]
    held = index.occupancy
    is_counted = job.memory_bytes and node.memory_bytes
    if held.cpus[node.name] + job.cpus > node.cpus:
        return False
    if is_counted and held.memory_bytes[node.name] + job.memory_bytes > node.memory_bytes:
        return False
    return held.tenants.keys().isdisjoint(worker.device_ids) or all(
        held.admits(job, index.device[each], worker.share_bytes) for each in worker.device_ids
    )


def _placement(index: ClusterIndex, job: Job, worker: Worker) -> Placement:
    devices = tuple(map(index.device.__getitem__, worker.device_ids))
    cap = min(job.needed_bytes, worker.grant_bytes)  # 0 for an `auto` job on a device of unknown size
    if job.auto and devices and not job.needed_bytes:
        cap = worker.grant_bytes - max(device.overhead_bytes for device in devices)
        cap = cap if cap > 0 else worker.grant_bytes
    return Placement(worker.node, devices, worker.grant_bytes, cap, worker.shared)
