"""The cheapest leases for one deadline, for the search core. Each task has a trail for each VM type."""

import itertools
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from elastrain_planner.leasing import packing, timeline
from elastrain_planner.leasing.arrays import GPU, LEASE, NONE, ORDER, VM_TYPE, make_terms, paid_work_costs
from elastrain_planner.locality import with_transfers
from elastrain_planner.per_task import choose_vm_types
from elastrain_planner.search.algorithms import BROOD, Genes, Rng
from elastrain_planner.search.kernel import new_dice
from elastrain_planner.search.race import Candidate, Race
from elastrain_planner.tables import Floats, Ints, Schedule, Tables, make_schedule

THRIFT = 8  # how strongly ants prefer the VM types on which a task's work is cheap
STEPS_PER_TASK = 100  # in the shortest walk
MOST_STEPS = 20_000  # so that even the longest walk overruns a time limit by little
LONGEST_WALK = 30  # times the shortest
COOLEST_START = 0.7

Mask = NDArray[np.bool_]


def kernels_for(tables: Tables) -> list[ModuleType]:
    """Packing is much faster, but knows no `after`, no own machines, nor that an ended lease frees quota."""
    if tables.is_own.any():
        return [timeline]
    widths = sorted(set(tables.task_gpus.tolist()))
    if any(tables.predecessors) or any(wide % narrow for narrow, wide in itertools.pairwise(widths)):
        return [timeline]
    shared_quota = ((tables.quota_use > 0).sum(axis=1) > 1).any()
    return [packing, timeline] if shared_quota else [packing]


class LeaseProblem:
    def __init__(self, tables: Tables, deadline: int, kernels: ModuleType) -> None:
        self._tables = tables
        self._kernels = kernels
        self._terms = make_terms(tables, deadline)
        self._workspace = kernels.new_workspace(self._terms)
        self._tasks = np.arange(len(tables.tasks))
        self._shortest = tables.shortest_runtimes()
        # Tasks go to what is free unasked, so a wish says what to rent once that is full.
        self._work_costs = paid_work_costs(tables)
        before, behind = tables.chains(self._shortest)
        self._latest_due = deadline - behind
        room = np.maximum(self._latest_due - before - tables.order.boot_time, self._shortest)
        costs = with_transfers(tables, np.where(tables.runtime <= room[:, None], self._work_costs, np.inf))
        self._appeal = (costs.min(axis=1, keepdims=True) / costs) ** THRIFT
        count = len(self._tasks)
        self._steps = min(STEPS_PER_TASK * count, MOST_STEPS)
        if kernels is timeline:  # where a step takes time in proportion to the whole graph
            self._steps = min(
                self._steps // 10, 1 + 10 * MOST_STEPS // (count + len(self._terms.predecessors))
            )
        self.ceiling = self._terms.ceiling
        self.trail_shape = (count, len(tables.vm_types))
        self.weakest_trail = min(0.1, 1 / count)

    def build(self, trails: Floats, rng: Rng) -> Genes:
        return self._pack(self._wishes(trails, rng), earliness=rng.random())

    def follow(self, guide: Genes, trails: Floats, rng: Rng) -> Candidate:
        """Packs the tasks of a few leases anew. Its walk is short and cool, which spares the rest."""
        genes = self._repack(guide.copy(), self._a_few_leases(guide, rng), self._wishes(trails, rng))
        return self._walk(genes, self._steps, COOLEST_START, 1.0, rng)

    def cross(self, mother: Genes, father: Genes, rng: Rng) -> Genes:
        """Some leases of the mother, the father's that share no task with them, and the rest repacked."""
        count = len(self._tasks)
        inherited = (rng.random(count + 1) < rng.uniform(0.5, 1))[mother[LEASE]]
        child = np.where(inherited, mother, father)
        child[LEASE, ~inherited] += count + 1
        broken = np.zeros(count + 1, bool)
        broken[father[LEASE, inherited]] = True
        # A head of one order, and the rest in the other's, still respects `after`.
        head = mother[ORDER, : rng.integers(count + 1)]
        in_head = np.zeros(count, bool)
        in_head[head] = True
        child[ORDER] = np.concatenate([head, father[ORDER][~in_head[father[ORDER]]]])
        return self._repack(child, ~inherited & broken[father[LEASE]], mother[VM_TYPE].copy())

    def mutate(self, genes: Genes, rng: Rng) -> Genes:
        """Gives up a few leases, and packs their tasks anew: onto one VM type, or wherever is cheapest."""
        loose = self._a_few_leases(genes, rng)
        odds = self._appeal[rng.choice(self._tasks[loose])] ** (2 / THRIFT)
        wish = rng.choice(len(odds), p=odds / odds.sum()) if rng.random() < 0.7 else NONE
        return self._repack(genes.copy(), loose, np.full(len(self._tasks), wish))

    def finish(self, genes: Genes, rng: Rng) -> Candidate:
        """The local search is a cooling walk. Most are short; tight packings need the few long ones."""
        steps = int(self._steps * LONGEST_WALK ** (rng.random() ** 2))
        return self._walk(genes, steps, COOLEST_START * rng.random(), 1.0, rng)

    def choices(self, genes: Genes) -> Ints:
        indexes: Ints = self._tasks * self.trail_shape[1] + genes[VM_TYPE]
        return indexes

    def anneal(self, race: Race, rng: Rng, starts: Sequence[Candidate]) -> None:
        """Simulated annealing: the local search's moves in one long walk, from the best of the starts."""
        genes = race.enter(min(starts, key=lambda start: start.cost)).genes.copy()
        progress = 0.0
        while race.next_iteration():
            before, progress = progress, race.progress()
            race.enter(self._walk(genes, BROOD * self._steps, before, progress, rng))

    def greedy(self) -> list[Candidate]:
        """Longest task first: where it adds least, or on its cheapest type if shared, or if alone."""
        tables = self._tables
        alone = np.where(tables.runtime > 0, tables.runtime * tables.usd_per_second, np.inf)
        alone = tables.unless_needed(alone, tables.is_own)
        thrifty = [
            choose_vm_types(tables, costs, self._terms.deadline) for costs in (self._work_costs, alone)
        ]
        return [self.packed(wishes) for wishes in (np.full(len(self._tasks), NONE), *thrifty)]

    def packed(self, wishes: Ints) -> Candidate:
        """Each task on the VM type wished for, as far as the deadline and the quotas allow."""
        return self._price(self._pack(wishes, earliness=0.0))

    def adopt(self, schedule: Schedule) -> Candidate:
        order = np.argsort(schedule.start, kind="stable")
        return self._price(np.stack([schedule.lease, schedule.vm_type, schedule.first_gpu, order]))

    def to_schedule(self, candidate: Candidate) -> Schedule | None:
        """It may be late. None if it breaks a quota."""
        if candidate.cost >= 3.5 * self._terms.ceiling:
            return None
        genes = candidate.genes
        start = self._kernels.start_times(self._terms, self._workspace, genes)
        return make_schedule(self._tables, genes[LEASE], genes[VM_TYPE], genes[GPU], start)

    def _wishes(self, trails: Floats, rng: Rng) -> Ints:
        odds = np.cumsum(trails * self._appeal, axis=1)
        wishes: Ints = (odds > rng.random((len(odds), 1)) * odds[:, -1:]).argmax(axis=1)
        return wishes

    def _a_few_leases(self, genes: Genes, rng: Rng) -> Mask:
        """Which tasks they run."""
        return np.isin(genes[LEASE], rng.choice(genes[LEASE], size=rng.integers(1, 4)))

    def _pack(self, wishes: Ints, earliness: float) -> Genes:
        """Takes tasks in an order between longest chain first, at `earliness` 0, and earliest start first."""
        runtimes = np.where(wishes == NONE, self._shortest, self._tables.runtime[self._tasks, wishes])
        genes = np.full((4, len(wishes)), NONE)
        due = self._latest_due
        if len(self._terms.predecessors):
            before, behind = self._tables.chains(runtimes)
            due = self._terms.deadline - behind
            genes[ORDER] = np.argsort(
                earliness * before - (1 - earliness) * (runtimes + behind), kind="stable"
            )
        else:
            genes[ORDER] = np.lexsort((-runtimes, -self._tables.task_gpus))
        self._kernels.complete(self._terms, self._workspace, genes, wishes, due)
        return genes

    def _repack(self, genes: Genes, loose: Mask, wishes: Ints) -> Genes:
        genes[LEASE, ~loose] = np.unique(genes[LEASE, ~loose], return_inverse=True)[1]
        genes[LEASE, loose] = NONE
        self._kernels.complete(self._terms, self._workspace, genes, wishes, self._latest_due)
        return genes

    def _price(self, genes: Genes) -> Candidate:
        return self._walk(genes, 0, 1.0, 1.0, np.random.default_rng(0))

    def _walk(self, genes: Genes, steps: int, start: float, stop: float, rng: Rng) -> Candidate:
        best = np.empty_like(genes)
        cost = self._kernels.walk(
            self._terms, self._workspace, genes, best, steps, start, stop, new_dice(rng)
        )
        return Candidate(best, cost)
