"""True lower bounds, from a relaxation that HiGHS solves.

The relaxation gives each task a VM type, but pools all the leases of a type: their GPU-seconds must hold
the work, and each pays for a boot, ends by the deadline and is billed in whole steps. Every real plan is
one of its solutions, so none costs less than its optimum, or than the solver's bound on that.
It leaves out the cost of moving data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import highspy
import numpy as np

from elastrain_planner.tables import Ints, Tables

MOST_CHOICES = 40_000  # of a task and a VM type; beyond it only the price of the work itself is used
MOST_WHOLE_CHOICES = 1500  # beyond it a task may be split between types, which is weaker but quick
MOST_LINKS = 10_000  # in `after`; leaving out the rest only weakens the bound
MOST_NODES = 300  # a limit that, unlike time, gives the same result on every run
_HOUR = 3600  # the solver works in hours, which keeps its coefficients near 1
_SAFETY = 1 - 1e-6  # for the solver's tolerances


@dataclass(frozen=True, eq=False)
class Bound:
    cost: float  # infinite if no plan meets the deadline
    vm_types: Ints | None = None  # each task's in the relaxation's best solution: a good start for a search


def cost_bound(tables: Tables, deadline: int, seconds: float, whole_tasks: bool = True) -> Bound:
    """No plan that ends by the deadline costs less. With too little time the bound is weaker, but holds."""
    if deadline < tables.critical_path():
        return Bound(math.inf)
    span = min(deadline, tables.horizon()) - tables.order.boot_time
    before, behind = tables.chains(tables.shortest_runtimes())
    fits = (tables.runtime > 0) & (tables.runtime <= (span - before - behind)[:, None])
    free_after = tables.free_after[:, tables.task_gpus - 1].T
    fits &= tables.runtime <= span + tables.order.boot_time - free_after - behind[:, None]
    if not fits.any(axis=1).all():
        return Bound(math.inf)
    work = _SAFETY * float(np.where(fits, tables.work_costs(), np.inf).min(axis=1).sum())
    if fits.sum() > MOST_CHOICES or seconds <= 0:
        return Bound(work)

    task, vm_type = np.nonzero(fits)
    program = _relaxation(tables, span, task, vm_type, whole_tasks and len(task) <= MOST_WHOLE_CHOICES)
    least, solution = program.solve(seconds)
    if solution is None:
        return Bound(max(work, least * _SAFETY))
    shares = np.full(fits.shape, -1.0)
    shares[task, vm_type] = solution[: len(task)]
    return Bound(max(work, least * _SAFETY), shares.argmax(axis=1))


class _Program:
    """A mixed-integer program to minimise, built a row at a time."""

    def __init__(self) -> None:
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._highs.setOptionValue("output_flag", False)
        self._count = 0

    def columns(self, count: int, most: float, whole: bool, costs: np.ndarray | float = 0.0) -> Ints:
        indexes = np.arange(self._count, self._count + count, dtype=np.int32)
        self._count += count
        self._highs.addVars(count, np.zeros(count), np.full(count, float(most)))
        self._highs.changeColsCost(count, indexes, np.zeros(count) + costs)
        self._highs.changeColsIntegrality(count, indexes, np.full(count, whole, np.uint8))
        return indexes.astype(np.int64)

    def at_most(
        self, limit: float, *terms: tuple[Ints | np.int64, np.ndarray | float], equal: bool = False
    ) -> None:
        """Each term is some columns and their coefficients."""
        columns = np.concatenate([np.atleast_1d(columns) for columns, _ in terms]).astype(np.int32)
        values = np.concatenate([np.zeros(np.size(columns)) + values for columns, values in terms])
        self._highs.addRow(limit if equal else -highspy.kHighsInf, limit, len(columns), columns, values)

    def solve(self, seconds: float) -> tuple[float, Sequence[float] | None]:
        """A bound on the optimum, and the best solution found."""
        self._highs.setOptionValue("threads", 1)
        self._highs.setOptionValue("time_limit", seconds)
        self._highs.setOptionValue("mip_max_nodes", MOST_NODES)
        self._highs.setOptionValue("mip_rel_gap", 1e-5)
        self._highs.run()
        if self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return math.inf, None
        solution, least = self._highs.getSolution(), self._highs.getInfo().mip_dual_bound
        return least if math.isfinite(least) else 0.0, solution.col_value if solution.value_valid else None


def _relaxation(tables: Tables, span: int, task: Ints, vm_type: Ints, whole_tasks: bool) -> _Program:
    """`task` and `vm_type` list the choices, by task. `span` runs from the first boot to the deadline."""
    billing, types, tasks = tables.order.billing, len(tables.vm_types), len(tables.tasks)
    boot, room = tables.order.boot_time / _HOUR, span / _HOUR
    hours, width = tables.runtime[task, vm_type] / _HOUR, tables.task_gpus[task]

    program = _Program()
    chosen = program.columns(len(task), 1, whole_tasks)
    leases = program.columns(types, tasks, True)
    leased = program.columns(types, math.inf, False)
    billed = program.columns(types, math.inf, billing.step_seconds == _HOUR, tables.usd_per_second * _HOUR)

    of_task = np.split(chosen, np.flatnonzero(np.diff(task)) + 1)
    for choices in of_task:
        program.at_most(1, (choices, 1), equal=True)
    for each, gpus in enumerate(tables.vm_gpus):
        choices = np.flatnonzero(vm_type == each)
        # Where all the tasks have one width, the GPUs that it leaves over are of no use.
        common_width = int(np.gcd.reduce(width[choices])) or 1
        share = width[choices] / (gpus - gpus % common_width)
        program.at_most(0, (choices, hours[choices] * share), (leases[each], boot), (leased[each], -1))
        program.at_most(0, (leased[each], 1), (leases[each], -(boot + room)))
        program.at_most(0, (leased[each], 1), (billed[each], -1))
        program.at_most(0, (leases[each], billing.minimum_seconds / _HOUR), (billed[each], -1))
        if tables.is_own[each]:
            free_after = np.maximum(tables.free_after[each, :gpus] / _HOUR, boot)
            free_hours = float(np.maximum(boot + room - free_after, 0).sum())
            program.at_most(free_hours, (choices, hours[choices] * width[choices]))
        # A GPU has time for at most k tasks that each take more than a (k+1)th of it.
        for k in (1, 2):
            long = tables.runtime[task[choices], each] * (k + 1) > span
            program.at_most(0, (choices[long], share[long]), (leases[each], -k))
        if whole_tasks:
            for choice in choices:
                program.at_most(0, (choice, 1), (leases[each], -1))
                if gpus > 1:  # a lease is as long as its longest task, however many GPUs stand idle
                    program.at_most(0, (choice, hours[choice]), (leases[each], boot), (leased[each], -1))
    for use, limit in zip(tables.quota_use, tables.quota_limit, strict=True):
        if use.any():
            program.at_most(limit - limit % np.gcd.reduce(use), (leased, use / (boot + room)))

    links = tables.links.T.tolist()
    if links:
        starts = program.columns(tasks, room, False)
        for each, choices in enumerate(of_task):
            program.at_most(room, (starts[each], 1), (choices, hours[choices]))
        for earlier, later in links[:MOST_LINKS]:
            choices = of_task[earlier]
            program.at_most(0, (starts[earlier], 1), (choices, hours[choices]), (starts[later], -1))
    return program
