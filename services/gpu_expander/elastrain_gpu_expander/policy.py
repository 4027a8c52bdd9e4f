"""The decision: how many workers each job gets, and where. It is a pure function of a snapshot and a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from elastrain_gpu_expander import explain
from elastrain_gpu_expander.actions import changes_now
from elastrain_gpu_expander.allocation.fair_share import PATIENCE_SECONDS, FairShares, fair_shares
from elastrain_gpu_expander.allocation.target_sizes import Target, target_sizes
from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Change, Job, Regrant, Snapshot, User
from elastrain_gpu_expander.placement import data_workers
from elastrain_gpu_expander.placement.defragment import defragment
from elastrain_gpu_expander.placement.plan import Plan
from elastrain_gpu_expander.preemption import anti_thrash, freezing, shrink_grants
from elastrain_gpu_expander.preemption.backfill import Reservation, holding_back, nodes_of, serve_claims
from elastrain_gpu_expander.preemption.preempt import preempt_for

_MOST_REPLANS = 3


@dataclass(frozen=True)
class _Decision:
    plan: Plan
    shares: FairShares
    reservations: list[Reservation]
    queue: list[Job]


def decide(cluster: Snapshot, now: float) -> dict[str, Change]:
    """A change, with a reason, for each job that can take one. `now` is on the clock of the jobs' times."""
    changes: dict[str, Change] = {}
    with _without_garbage_collection():
        for part in _apart(cluster):
            changes |= _decide_part(part, now)
    return changes


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A decision keeps nearly all that it makes, so the collector would only walk a large cluster in vain."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _apart(cluster: Snapshot) -> list[Snapshot]:
    """Each leased node, with the jobs pinned to it, is a cluster of its own where no quota applies."""
    leased = {node.name: node for node in cluster.nodes if node.leased}
    if not leased:
        return [cluster]
    jobs: dict[str, list[Job]] = {"": []}
    for job in cluster.jobs:
        jobs.setdefault(job.pinned_node if job.pinned_node in leased else "", []).append(job)
    own = tuple(node for node in cluster.nodes if not node.leased)
    users = {name: User(revoked=user.revoked) for name, user in cluster.users.items()}
    return [replace(cluster, nodes=own, jobs=tuple(jobs.pop("")))] + [
        replace(cluster, users=users, nodes=(leased[name],), jobs=tuple(pinned))
        for name, pinned in jobs.items()
    ]


def _decide_part(cluster: Snapshot, now: float) -> dict[str, Change]:
    occupancy, under_way = Occupancy(cluster.jobs, cluster.jobs_per_card), shrink_grants.under_way(cluster)
    cluster = replace(cluster, jobs=tuple(map(_without_losses, cluster.jobs)))
    # A plan with every grant tight shows which ones are in the way. The others stay as they are.
    grants = shrink_grants.possible(cluster)
    while True:
        decision = _lasting_decision(
            shrink_grants.once_tightened(cluster, under_way | grants), now, occupancy
        )
        takers = shrink_grants.needed(decision.plan, grants)
        if len(takers) == len(grants):
            break
        grants = {worker_id: grants[worker_id] for worker_id in takers}
    changes = changes_now(decision.plan)
    freezing.thaw_on_draining_nodes(decision.plan.index, changes)
    data_workers.allocate(decision.plan, changes)
    for job in decision.plan.index.jobs if grants else ():
        change = changes[job.id]
        if not (change.start or change.stop):
            change.regrants = [
                Regrant(w.id, w.grant_bytes, job.needed_bytes) for w in job.staying if w.id in grants
            ]
    explain.explain(changes, decision.plan, decision.shares, decision.reservations, decision.queue, takers)
    _hand_on_claims(changes, decision)
    return changes


def _without_losses(job: Job) -> Job:
    """A restart job that has saved nothing would start from the top at any other size."""
    if job.live or job.resumable or not (job.staying and job.max_workers):
        return job
    return replace(job, min_workers=len(job.staying), max_workers=len(job.staying))


def _hand_on_claims(changes: dict[str, Change], decision: _Decision) -> None:
    """A job keeps its claim while it runs, to show whom it overtook, and loses it when it is stopped."""
    for job in decision.plan.index.jobs:
        change = changes[job.id]
        if not job.workers or len(change.stop) < len(job.staying):
            drawn = decision.shares.next_claim if change.start and not job.workers else 0
            change.claim = job.claim or decision.shares.claims.get(job.id, drawn)


def _lasting_decision(cluster: Snapshot, now: float, occupancy: Occupancy) -> _Decision:
    decision = _decide(ClusterIndex(cluster, now, occupancy))
    for _ in range(_MOST_REPLANS):
        if not (job_ids := anti_thrash.stopped_in_vain(decision.plan, lambda index: _decide(index).plan)):
            break
        cluster = anti_thrash.leaving_alone(cluster, job_ids)
        decision = _decide(ClusterIndex(cluster, now, occupancy))
    return decision


def _decide(index: ClusterIndex) -> _Decision:
    shares = fair_shares(index)
    targets = target_sizes(index, shares)
    plan = Plan(index)
    holders = [job for job in index.holders if job.max_workers]
    for job in holders:
        plan.cut_to(job, targets[job.id])
    _serve_urgent(plan, shares)
    freezing.freeze_the_evicted(plan)
    freezing.serve_frozen(plan, shares, targets)
    reservations = serve_claims(plan, shares)
    placer = _Placer(plan, reservations)
    placer.place_targets(targets)
    _undo_needless_cuts(plan, holders)
    queue = _queue(plan, shares, reservations)
    placer.fill_idle_devices([job for job in queue if job.id not in index.far_back])
    for job in holders:
        plan.keep_instead_of_replacing(job)
    return _Decision(plan, shares, reservations, queue)


def _undo_needless_cuts(plan: Plan, holders: list[Job]) -> None:
    """Suspensions first, and again last: a job that goes back to where it was leaves other devices free."""
    suspended = [job for job in holders if not plan.planned[job.id]]
    for job in [*suspended, *(job for job in holders if plan.planned[job.id]), *suspended]:
        plan.put_back(job)


def _serve_urgent(plan: Plan, shares: FairShares) -> None:
    hopeless: set[tuple[object, ...]] = set()
    for job in (job for job in plan.index.jobs if job.urgent):
        lacks_workers = not job.staying or (job.live and len(job.staying) < job.min_workers)
        kind = job.user, job.needs
        if lacks_workers and kind not in hopeless and not preempt_for(plan, job, shares):
            hopeless.add(kind)


class _Placer:
    def __init__(self, plan: Plan, reservations: list[Reservation]) -> None:
        self._plan = plan
        self._index = plan.index
        self._reservations = reservations
        self._no_room_for: set[tuple[object, ...]] = set()

    def place_targets(self, targets: dict[str, Target]) -> None:
        """Starts before growth; jobs with less choice before others; large first, while nodes are whole."""
        planned = self._plan.planned
        jobs = [job for job in self._index.jobs if targets[job.id].workers]

        def place_again(job: Job) -> None:
            self._no_room_for.clear()
            self._improve(job, targets[job.id].workers, [targets[job.id].pool])

        def turn(job: Job) -> tuple[int, ...]:
            target = targets[job.id]
            choice = not job.pinned_node, job.shares, len(target.pool) > 1
            size = target.workers * job.gpus, job.needed_bytes
            gave_way = self._just_gave_way(job)
            # One that must start again at another size still comes before growth, or it could lose its place.
            is_late = bool(planned[job.id]) or (gave_way and not job.staying)
            return is_late, gave_way, *choice, -size[0], -size[1]

        for job in sorted(jobs, key=turn):
            self._improve(job, targets[job.id].workers, [targets[job.id].pool])
        if not any(each.is_firm for each in self._reservations):
            defragment(self._plan, targets, place_again)

    def fill_idle_devices(self, queue: list[Job]) -> None:
        """With what the targets left over, since they take no account of nodes."""
        self._no_room_for.clear()
        planned = self._plan.planned
        holders = [job for job in self._index.jobs if planned[job.id]]
        for job in holders:
            if job.live and job.staying and self._plan.is_untouched(job):
                self._plan.grow_towards_minimum(job)
        self._start_what_fits(queue)
        for job in holders + [job for job in queue if planned[job.id]]:
            if self._plan.free.spare_devices or job.shares or not job.gpus:
                self._improve(job, job.max_workers, self._index.pools(job))
        self._start_what_fits(queue)  # a job that moved has left a gap

    def _start_what_fits(self, queue: list[Job]) -> None:
        free, planned = self._plan.free, self._plan.planned
        for job in queue:
            if not planned[job.id] and free.may_hold(job):
                self._improve(job, job.min_workers, self._index.pools(job))

    def _just_gave_way(self, job: Job) -> bool:
        """Targets only estimate where shares fit. Placed early, a job could take back what it gave up."""
        if not job.shares or self._plan.planned[job.id]:
            return False
        is_recent = job.device_seconds > 0 and self._index.now - job.waiting_since < PATIENCE_SECONDS
        return is_recent or bool(job.workers)

    def _improve(self, job: Job, most: int, pools: list[tuple[str, ...]]) -> None:
        plan = self._plan
        before = plan.planned[job.id]
        if before and job.max_workers == 1 and len(pools) == 1:
            return
        if not before and (job.needs, *pools) in self._no_room_for:
            return
        if not before and all(plan.free.most_workers(job, pool) < job.min_workers for pool in pools):
            self._no_room_for.add((job.needs, *pools))
            return
        reservations = holding_back(job, self._reservations, plan) if self._reservations else []
        closed = nodes_of(reservations) if reservations else frozenset()
        if job.gpus and (own := [each.job for each in reservations if each.job.user == job.user]):
            # Their room in the quota is kept too.
            kept = sum(self._index.devices_at(each, each.min_workers) for each in own)
            most = min(most, len(before) + self._index.workers_within(job, plan.quota_left(job.user) - kept))
        # Whether a share is within a quota depends on the device.
        has_quota = job.shares and self._index.cluster.users[job.user].quota is not None
        key = job.needs, closed, has_quota and job.user, *pools
        if (not before and key in self._no_room_for) or min(most, plan.most_by_quota(job)) < job.min_workers:
            return
        had = list(before)
        plan.improve(job, most, pools, closed)
        if not plan.planned[job.id]:
            self._no_room_for.add(key)
        elif had and plan.planned[job.id][: len(had)] != had:
            self._no_room_for.clear()


def _queue(plan: Plan, shares: FairShares, reservations: list[Reservation]) -> list[Job]:
    """The jobs without workers, in the order in which devices would reach them."""
    level = plan.devices_of.copy()
    first = {each.job.id for each in reservations if each.is_firm}
    turns = []
    unplaced = plan.index.far_back | {job.id for job in plan.index.jobs if not plan.planned[job.id]}
    waiting = (job for job in plan.index.cluster.jobs if job.id in unplaced)
    for job in sorted(waiting, key=lambda job: -job.priority):
        level[job.user] += job.min_workers * plan.index.new_portion(job)
        turns.append(((not job.urgent, job.id not in first, level[job.user] / shares.weights[job.user]), job))
    return [job for _, job in sorted(turns, key=lambda turn: turn[0])]
