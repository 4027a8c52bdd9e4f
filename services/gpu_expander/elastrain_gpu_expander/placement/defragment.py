"""Gathers a scattered job on fewer nodes by moving others aside, where that gains more than it costs."""

import heapq
from collections import Counter
from collections.abc import Callable

from elastrain_gpu_expander.allocation.target_sizes import Target
from elastrain_gpu_expander.model.free_capacity import Layout
from elastrain_gpu_expander.model.snapshot import Job, Worker
from elastrain_gpu_expander.model.throughput import mix
from elastrain_gpu_expander.placement.plan import Plan

_MOST_TRIES = 6  # each looks at every job
_MOST_NODES = 64  # to look at for each one that is cleared

_Tenants = dict[str, dict[str, Job]]
"""By node and job."""


def defragment(plan: Plan, targets: dict[str, Target], place: Callable[[Job], None]) -> None:
    """`place` gives a job that was moved aside the best that is left. Only measured speeds are a cause."""
    gains = []
    for job in plan.index.jobs:
        target, planned = targets[job.id], plan.planned[job.id]
        if target.workers > 1 and planned and job.gpus and job.speeds.measured and _may_gather(job, target):
            utility = plan.index.utility(job)
            packed = utility.packed(mix(target.pool), target.workers)
            if len(planned) < target.workers or len({worker.node for worker in planned}) > packed.nodes:
                best = utility.value_of_change(utility.step_seconds(packed), utility.meanwhile_in_place)
                gains.append((best - plan.value(job, planned), job))
    tenants: _Tenants = {}
    for gain, job in heapq.nlargest(_MOST_TRIES, gains, key=lambda each: each[0]):
        if gain > 0 and targets[job.id].workers <= plan.most_by_quota(job):
            for keeps_chief in (True, False):
                is_allowed = job.live and plan.planned[job.id][0].id if keeps_chief else plan.may_restart(job)
                if not is_allowed:
                    continue
                tenants = tenants or _tenants(plan)
                if _Attempt(plan, job, targets[job.id], tenants).pays(keeps_chief, gain, place):
                    tenants = {}
                    break


def _may_gather(job: Job, target: Target) -> bool:
    """An exact job's chief has to stay on its own type."""
    return not (job.shares or job.frozen or (job.exact and len(target.pool) > 1))


def _tenants(plan: Plan) -> _Tenants:
    tenants: _Tenants = {}
    for job in plan.index.jobs:
        for worker in plan.planned[job.id]:
            tenants.setdefault(worker.node, {})[job.id] = job
    return tenants


class _Attempt:
    def __init__(self, plan: Plan, job: Job, target: Target, tenants: _Tenants) -> None:
        self._plan, self._job, self._target, self._tenants = plan, job, target, tenants
        self._before: dict[str, tuple[Job, list[Worker]]] = {}

    def pays(self, keeps_chief: bool, gain: float, place: Callable[[Job], None]) -> bool:
        """Carry it out and return True, or leave the plan as it was."""
        plan, job = self._plan, self._job
        own = [worker for worker in plan.planned[job.id] if worker.id] if keeps_chief else []
        self._set(job, [])
        if layout := self._clear_nodes(own, gain):
            kept = []
            for worker in own:
                if layout.get(worker.node) and plan.free.is_spare(job, [worker]):
                    layout[worker.node] -= 1
                    kept.append(worker)
            plan.assign(job, kept)
            plan.add(job, layout, self._target.pool)
            for other, before in sorted(self._before.values(), key=lambda each: -len(each[1])):
                if other is not job and before:
                    place(other)
            changed = self._before.values()
            is_sound = len(kept) >= job.floor or not own
            if (
                is_sound
                and all(plan.planned[each.id] for each, _ in changed)
                and sum(
                    plan.value(each, plan.planned[each.id]) - plan.value(each, before)
                    for each, before in changed
                )
                > 0
            ):
                return True
        for each, _ in self._before.values():
            plan.assign(each, [])
        for each, before in self._before.values():
            plan.assign(each, before)
        return False

    def _clear_nodes(self, own: list[Worker], budget: float) -> Layout | None:
        """The fewest nodes that hold its target, each the cheapest to clear."""
        index, job, pool = self._plan.index, self._job, self._target.pool
        crowd = Counter(worker.node for worker in own)
        names = [node.name for node in index.open_nodes]
        if len(names) > _MOST_NODES:  # those from its own on, so that jobs look in different places
            first = names.index(home) if (home := self._before[job.id][1][0].node) in names else 0
            names = (names[first:] + names[:first])[: _MOST_NODES + self._target.workers]
        layout: Layout = {}
        while missing := min(self._target.workers - sum(layout.values()), index.utility(job).per_node):
            offers = (
                (*offer, name)
                for name in ([own[0].node] if own and not layout else names)
                if name not in layout and name in index.open_names and (offer := self._offer(name, missing))
            )
            best = min(offers, key=lambda offer: (offer[0], -crowd[offer[2]]), default=None)
            if best is None or (budget := budget - best[0]) <= 0:
                return None
            _, movers, name = best
            for other in movers:
                self._set(other, self._rest_of(other, name))
            if self._plan.free.capacity(job, name, pool) < missing:
                return None
            layout[name] = missing
        return layout

    def _offer(self, node: str, workers: int) -> tuple[float, list[Job]] | None:
        """What it costs to make room for that many on the node, and who has to move."""
        plan, job, pool = self._plan, self._job, self._target.pool
        short = (workers - plan.free.capacity(job, node, pool)) * job.gpus
        if short <= 0:
            return 0.0, []
        if plan.index.whole.capacity(job, node, pool) < workers:
            return None
        costs = [(self._cost(other, node), other) for other in self._tenants.get(node, {}).values()]
        total, movers = 0.0, []
        for cost, other in sorted(costs, key=lambda each: each[0]):
            if freed := sum(other.gpus for worker in plan.planned[other.id] if worker.node == node):
                total, short = total + cost, short - freed
                movers.append(other)
                if short <= 0:
                    return total, movers
        return None

    def _cost(self, other: Job, node: str) -> float:
        """Of the move alone: as if it found an equal place."""
        planned = self._plan.planned[other.id]
        if not planned or not planned[0].id:
            return 0.0
        moves_whole = not self._rest_of(other, node)
        if moves_whole and not self._plan.may_restart(other):
            return float("inf")
        return self._plan.index.utility(other).cost_of_moving(whole=moves_whole)

    def _rest_of(self, other: Job, node: str) -> list[Worker]:
        planned = self._plan.planned[other.id]
        if not other.live or not planned[0].id or planned[0].node == node:
            return []
        rest = [worker for worker in planned if worker.node != node and worker.id]
        return rest if len(rest) >= other.floor else []

    def _set(self, job: Job, workers: list[Worker]) -> None:
        self._before.setdefault(job.id, (job, list(self._plan.planned[job.id])))
        self._plan.assign(job, workers)
