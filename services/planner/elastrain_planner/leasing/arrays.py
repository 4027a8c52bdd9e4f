"""What the lease kernels read: the terms of one search, and the rows of a solution's genes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastrain_planner.search.kernel import Dice, below, kernel
from elastrain_planner.tables import Floats, Ints, Tables

# Each task's lease, VM type and first GPU; and all the tasks in an order that respects `after`.
LEASE, VM_TYPE, GPU, ORDER = range(4)
NONE = -1

# A walk cools from progress 0 to 1. Temperatures are shares of a mean task's cost.
HOT, COLD = 0.01, 0.0005
# While it is hot, a second past a paid hour or the deadline costs little more than any other.
GENTLE, STEEP = 1.3, 50.0
# This share of the energy is the price of the work alone, which tells apart plans with equal bills.
WORK_SHARE = 0.2
# To a search, what is free costs this much a second, since it compares costs by their ratios.
NEXT_TO_NOTHING = 1e-13


class Terms(NamedTuple):
    runtime: Ints
    by_runtime: Ints  # [VM type]: the tasks, shortest first
    task_gpus: Ints
    vm_gpus: Ints
    usd_per_second: Floats
    quota_use: Ints
    quota_limit: Ints
    predecessors: Ints  # those of task t are from first_predecessor[t] up to first_predecessor[t + 1]
    first_predecessor: Ints
    boot_time: int
    billing_step: int
    billing_minimum: int
    deadline: int
    task_cost: float  # of a mean task
    late_usd_per_second: float  # times the steepness
    ceiling: float  # above the cost of any plan that meets the deadline
    is_own: NDArray[np.bool_]
    free_after: Ints
    site: Ints
    usd_per_gb: Floats
    output_gb: Floats
    moves_data: bool


def make_terms(tables: Tables, deadline: int) -> Terms:
    order = tables.order
    longest_lease = max(min(deadline, tables.horizon()), order.billing.minimum_seconds) + 3600
    costs = paid_work_costs(tables)
    cheapest = costs.min(axis=1)
    quickest = np.where(tables.runtime == tables.shortest_runtimes()[:, None], costs, np.inf)
    prices = np.maximum(tables.usd_per_second, NEXT_TO_NOTHING)
    most_transfers = tables.output_gb[tables.links[0]].sum() * tables.usd_per_gb.max()
    return Terms(
        tables.runtime,
        np.argsort(tables.runtime.T, axis=1, kind="stable").copy(),
        tables.task_gpus,
        tables.vm_gpus,
        prices,
        tables.quota_use,
        tables.quota_limit,
        np.array([task for earlier in tables.predecessors for task in earlier], np.int64),
        np.cumsum([0, *map(len, tables.predecessors)]),
        order.boot_time,
        order.billing.step_seconds,
        order.billing.minimum_seconds,
        deadline,
        task_cost=float(cheapest.mean()),
        late_usd_per_second=0.4 * float((quickest.min(axis=1) / tables.shortest_runtimes()).mean()),
        ceiling=float(len(cheapest) * longest_lease * _dearest(tables) + most_transfers),
        is_own=tables.is_own,
        free_after=tables.free_after,
        site=tables.site,
        usd_per_gb=tables.usd_per_gb,
        output_gb=tables.output_gb,
        moves_data=tables.moves_data,
    )


def paid_work_costs(tables: Tables) -> Floats:
    """`Tables.work_costs`, with what is free at the dearest price. It sets the scale of a search."""
    at_the_dearest = tables.runtime * tables.task_gpus[:, None] * _dearest(tables)
    return np.where(tables.work_costs() > 0, tables.work_costs(), at_the_dearest)


def _dearest(tables: Tables) -> float:
    return float(tables.usd_per_second.max()) or 1 / 3600


@kernel
def billed(terms: Terms, seconds: int) -> int:
    if terms.billing_step > 1:
        seconds = (seconds + 3599) // 3600 * 3600
    return max(seconds, terms.billing_minimum)


@kernel
def fitness(terms: Terms, cost: float, seconds_late: int, over_quota: int) -> float:
    """A sound plan's cost. Any late plan is worse, and any that breaks a quota is worse again."""
    if over_quota:
        return terms.ceiling * (3 + over_quota)
    if seconds_late:
        return terms.ceiling * (2 + seconds_late / (seconds_late + terms.deadline))
    return cost


@kernel
def climate(terms: Terms, progress: float) -> tuple[float, float]:
    """A walk's temperature, and how steeply it charges for overruns."""
    return terms.task_cost * HOT * (COLD / HOT) ** progress, GENTLE * (STEEP / GENTLE) ** progress


@kernel
def usable_vm_type(terms: Terms, task: int, dice: Dice) -> int:
    """The cheaper for this task of two drawn at random, or NONE after bad luck."""
    chosen, least = NONE, np.inf
    for _ in range(2 + len(terms.vm_gpus) // 8):
        vm_type = below(dice, len(terms.vm_gpus))
        cost = terms.runtime[task, vm_type] * terms.usd_per_second[vm_type] / terms.vm_gpus[vm_type]
        if 0 < cost < least:
            chosen, least = vm_type, cost
    return chosen


@kernel
def over_quota(terms: Terms, used: Ints, opened: int, closed: int) -> int:
    """By how much the quotas would be passed with one lease more and one less. Either type may be NONE."""
    excess = 0
    for quota in range(len(used)):
        amount = used[quota] - terms.quota_limit[quota]
        amount += terms.quota_use[quota, opened] if opened != NONE else 0
        amount -= terms.quota_use[quota, closed] if closed != NONE else 0
        excess += max(0, amount)
    return excess


@kernel
def insertion_score(
    terms: Terms, task: int, vm_type: int, wish: int, paid_before: int, paid_after: int, seconds_late: int
) -> float:
    """Lower is better: first be in time, then on the VM type wished for, then add least to the bill.

    A free VM type is as good as the one wished for.
    """
    price = terms.usd_per_second[vm_type]
    work = terms.runtime[task, vm_type] * terms.task_gpus[task] / terms.vm_gpus[vm_type]
    score = price * (paid_after - paid_before + 0.01 * work)
    if seconds_late > 0:
        return float(score + terms.ceiling * (2 + seconds_late / terms.deadline))
    return float(score + terms.ceiling * (wish != NONE and wish != vm_type and price > NEXT_TO_NOTHING))


@kernel
def copy_genes(source: Ints, target: Ints) -> None:
    for row in range(source.shape[0]):
        for task in range(source.shape[1]):
            target[row, task] = source[row, task]
