"""Which evicted jobs are frozen, and when frozen jobs go on. They can only do so where they were."""

from collections import Counter

from elastrain_gpu_expander.allocation.fair_share import FairShares
from elastrain_gpu_expander.allocation.target_sizes import Target
from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.snapshot import Change, Placement
from elastrain_gpu_expander.placement.plan import Plan
from elastrain_gpu_expander.preemption.preempt import preempt_for


def serve_frozen(plan: Plan, shares: FairShares, targets: dict[str, Target]) -> None:
    """A frozen job has first call on its own devices, since any other job could go elsewhere."""
    for job in sorted((job for job in plan.index.jobs if job.frozen), key=lambda job: job.waiting_since):
        if targets[job.id].workers and job.id in shares.claims:
            preempt_for(plan, job, shares)
        elif not plan.planned[job.id]:
            plan.improve(job, job.min_workers, plan.index.pools(job))


def freeze_the_evicted(plan: Plan) -> None:
    """All that could not resume, unless the host memory that they would keep is what an urgent job needs.

    That memory is booked at once, so that no job loses its work for one that is not urgent.
    """
    index, spare = plan.index, plan.free.memory_bytes
    evicted = [job for job in index.jobs if job.id in plan.evicted and job.can_freeze] if plan.evicted else []
    for job in sorted(evicted, key=lambda job: -job.device_seconds):
        if index.as_submitted(job).resumable:
            continue
        kept: Counter[str] = Counter()
        for worker in job.kept_when_frozen:
            kept[worker.node] += worker.frozen_bytes
        if all(
            size <= spare.get(node, size) or not _is_memory_needed(plan, node) for node, size in kept.items()
        ):
            plan.freeze(job)


def thaw_on_draining_nodes(index: ClusterIndex, changes: dict[str, Change]) -> None:
    """No plan covers those nodes, but a frozen job there has to end before they are empty."""
    nodes, held = {node.name: node for node in index.cluster.nodes}, index.occupancy
    for job in (job for job in index.cluster.jobs if job.frozen and job.max_workers):
        places = Counter(worker.node for worker in job.frozen)
        if places.keys() <= index.open_names or not places.keys() <= nodes.keys():
            continue
        if not all(each in index.device for worker in job.frozen for each in worker.device_ids):
            continue
        owned = (w for each in held.jobs.values() if each.user == job.user for w in each.workers)
        devices = [(worker, index.device[each]) for worker in job.frozen for each in worker.device_ids]
        if (
            sum(map(index.portion, (*owned, *job.frozen))) <= index.quota(job.user) + ROUNDING
            and not index.cluster.users[job.user].revoked
            and all(held.cpus[name] + count * job.cpus <= nodes[name].cpus for name, count in places.items())
            and all(not device.lost and held.admits(job, device, w.share_bytes) for w, device in devices)
        ):
            start = [
                Placement(w.node, tuple(index.device[each] for each in w.device_ids)) for w in job.frozen
            ]
            changes[job.id] = Change(start=start)
            for worker in job.frozen:
                held.add(job, worker)


def _is_memory_needed(plan: Plan, node: str) -> bool:
    urgent = (job for job in plan.index.jobs if job.urgent and job.memory_bytes)
    return any(worker.node == node and not worker.id for job in urgent for worker in plan.planned[job.id])
