"""Keeps nodes for a job that cannot be placed yet, so that smaller jobs do not take each gap."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from elastrain_gpu_expander.allocation.fair_share import FairShares
from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.free_capacity import Layout
from elastrain_gpu_expander.model.snapshot import Job
from elastrain_gpu_expander.placement.plan import Plan
from elastrain_gpu_expander.preemption.preempt import preempt_for

_UNKNOWN_WAIT_SECONDS = 3600.0
_MOST_CLAIMANTS = 8
"""Of those that compete for the same devices. Each looks at every job. The others move up as these start."""


@dataclass(frozen=True)
class Reservation:
    job: Job
    nodes: frozenset[str]
    wait_seconds: float
    """Until the jobs in its way are expected to be gone."""
    ahead: frozenset[str]
    """The job itself, and those with an earlier claim."""
    is_firm: bool
    """Until its job is overdue, it holds back only a backlog: smaller jobs that were waiting before it."""

    def lets_in(self, job: Job) -> bool:
        """Backfill: the job can be taken off again, or its time limit ends it soon enough."""
        ends_in_time = job.seconds_allowed is not None and job.seconds_allowed <= self.wait_seconds
        if job.resumable or ends_in_time or job.urgent or job.id in self.ahead:
            return True
        is_backlog = job.waiting_since < self.job.waiting_since and _size(job) < _size(self.job)
        return not (self.is_firm or is_backlog)


def holding_back(job: Job, reservations: Sequence[Reservation], plan: Plan) -> list[Reservation]:
    """A running job may grow on reserved nodes, since it can be shrunk again."""
    if job.staying:
        return []
    return [each for each in reservations if not each.lets_in(job) and not plan.has_minimum(each.job)]


def nodes_of(reservations: Sequence[Reservation]) -> frozenset[str]:
    return frozenset().union(*(each.nodes for each in reservations))


def serve_claims(plan: Plan, shares: FairShares) -> list[Reservation]:
    """Place the first overdue job that room can be cleared for, and keep nodes for those before it."""
    reservations: list[Reservation] = []
    ahead: set[str] = set()
    seen: set[tuple[object, ...]] = set()
    tries: Counter[tuple[object, ...]] = Counter()
    firm: frozenset[str] = frozenset()
    for job in shares.claimants:
        ahead.add(job.id)
        kind, pools = (job.user, job.needs), plan.index.pools(job)
        line = job.pinned_node, job.barred_nodes, *pools
        if kind in seen or tries[line] == _MOST_CLAIMANTS or plan.has_minimum(job):
            continue
        seen.add(kind)
        # One that needs nodes which are reserved already takes no try from a job that can use others.
        if any(plan.index.whole.find(job, job.min_workers, pool, closed=firm) for pool in pools):
            tries[line] += 1
        elif len(seen) > _MOST_CLAIMANTS:
            continue
        is_overdue = job.id in shares.overdue
        if is_overdue and preempt_for(plan, job, shares, nodes_of(holding_back(job, reservations, plan))):
            break
        if is_overdue or all(each.is_firm for each in reservations):
            nodes, wait_seconds = _closest_nodes(plan.index, job, firm)
            if nodes:
                reservations.append(Reservation(job, nodes, wait_seconds, frozenset(ahead), is_overdue))
            if is_overdue:
                firm |= nodes
    return reservations


def _closest_nodes(index: ClusterIndex, job: Job, taken: Collection[str]) -> tuple[frozenset[str], float]:
    """The nodes that should hold the job soonest, and when. None if it needs some that are `taken`."""
    ends: dict[str, list[float | None]] = {name: [] for name in index.open_names if name not in taken}
    for other in index.cluster.jobs:
        if other.staying and not other.resumable and other is not job:
            for worker in other.staying[: other.floor or None]:
                ends.get(worker.node, []).append(index.utility(other).seconds_left())
    own = {worker.node for worker in job.staying}

    def distance(name: str) -> tuple[int, float]:
        """Backfill never raises it, or the reservation would wander from node to node."""
        unknown = ends[name].count(None)
        return unknown, 0.0 if unknown else max(filter(None, ends[name]), default=0.0)

    nearest_first = sorted(ends, key=lambda name: (name not in own, distance(name), name))
    choices = []
    for pool in index.pools(job):
        layout: Layout = {}
        missing = job.min_workers
        for name in nearest_first:
            if missing > 0 and (count := index.whole.capacity(job, name, pool)):
                layout[name] = count
                missing -= count
        if missing <= 0:
            choices.append(layout)
    if not choices:
        return frozenset(), 0.0
    nodes = min(choices, key=lambda layout: max(map(distance, layout)))
    waits = sorted(_UNKNOWN_WAIT_SECONDS if end is None else end for name in nodes for end in ends[name])
    # Enough of them have to go for the job to fit, and the soonest go first.
    spare = sum(nodes.values()) - job.min_workers
    return frozenset(nodes), waits[max(len(waits) - 1 - spare, 0)] if waits else 0.0


def _size(job: Job) -> tuple[int, bool, int]:
    return job.min_workers * job.gpus, not job.shares, job.min_workers * job.cpus
