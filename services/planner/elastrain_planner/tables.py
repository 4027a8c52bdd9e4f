"""An order as arrays: the VM types worth leasing, and tasks numbered so that each follows its `after`."""

import graphlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from elastrain.base.errors import InvalidInputError
from elastrain_planner.model import Lease, Order, OwnMachine, Plan, Run, Task, VmType
from elastrain_planner.offers import quota_use, site_of, useful_vm_types
from elastrain_planner.spot import spot_runtime

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Tables:
    order: Order
    tasks: list[Task]
    vm_types: list[VmType]
    runtime: Ints  # [task, VM type]; 0 where the task cannot run
    task_gpus: Ints
    predecessors: list[list[int]]
    vm_gpus: Ints
    usd_per_second: Floats
    quota_use: Ints  # [quota, VM type]: how much of the quota one lease takes
    quota_limit: Ints  # after the order's quotas, one for each own machine, since there is only one of it
    is_own: NDArray[np.bool_]  # [VM type]
    free_after: Ints  # [VM type, GPU], rising; 0 on a VM
    site: Ints  # [VM type]
    usd_per_gb: Floats  # [from site, to site]
    output_gb: Floats  # [task]
    links: Ints  # [2, link]: an earlier task, and one that follows it

    @property
    def moves_data(self) -> bool:
        return bool(self.usd_per_gb.any() and self.output_gb[self.links[0]].any())

    def transfer_cost(self, vm_type: Ints) -> float:
        """An output goes once to each site that reads it."""
        if not self.moves_data:
            return 0.0
        site = self.site[vm_type]
        task, target = np.unique(np.stack([self.links[0], site[self.links[1]]]), axis=1)
        return float(self.output_gb[task] @ self.usd_per_gb[site[task], target])

    def unless_needed(self, costs: Floats, shunned: NDArray[np.bool_]) -> Floats:
        """[task, VM type]: the costs, with the shunned types made dearer than any other."""
        dearest = float(costs[np.isfinite(costs)].max(initial=0))
        dearer: Floats = costs + shunned * 1e3 * (1 + dearest)
        return dearer

    def billed_seconds(self, seconds: Ints) -> Ints:
        step = self.order.billing.step_seconds
        return np.maximum(-(-seconds // step) * step, self.order.billing.minimum_seconds)

    def shortest_runtimes(self) -> Ints:
        shortest: Ints = np.where(self.runtime > 0, self.runtime, np.iinfo(np.int64).max).min(axis=1)
        return shortest

    def work_costs(self) -> Floats:
        """[task, VM type]: the price of just the GPU-seconds used; infinite where the task cannot run."""
        costs = self.runtime * self.task_gpus[:, None] * (self.usd_per_second / self.vm_gpus)
        return np.where(self.runtime > 0, costs, np.inf)

    def chains(self, runtimes: Ints) -> tuple[Ints, Ints]:
        """For each task, the seconds in the longest chain of tasks before it, and in that after it."""
        seconds = runtimes.tolist()
        before, behind = [0] * len(seconds), [0] * len(seconds)
        for task, earlier in enumerate(self.predecessors):
            if earlier:
                before[task] = max(before[other] + seconds[other] for other in earlier)
        for task in reversed(range(len(seconds))):
            for other in self.predecessors[task]:
                behind[other] = max(behind[other], behind[task] + seconds[task])
        return np.array(before), np.array(behind)

    def critical_path(self) -> int:
        """No plan ends sooner than this."""
        shortest = self.shortest_runtimes()
        return self.order.boot_time + int((self.chains(shortest)[0] + shortest).max())

    def horizon(self) -> int:
        """A deadline so late that it rules out no cheapest plan."""
        return int((self.runtime.max(axis=1) + self.order.boot_time).sum() + self.free_after.max())


@dataclass(frozen=True, eq=False)
class Schedule:
    """A plan as arrays over the tasks. A task holds adjacent GPUs of its lease."""

    lease: Ints
    vm_type: Ints
    first_gpu: Ints
    start: Ints
    cost: float
    makespan: int


def tabulate(order: Order) -> Tables:
    """The order must be valid."""
    by_name = {task.name: task for task in order.tasks}
    sorter = graphlib.TopologicalSorter({task.name: task.after for task in order.tasks})
    tasks = [by_name[name] for name in sorter.static_order()]
    number = {task.name: index for index, task in enumerate(tasks)}
    vm_types = useful_vm_types(order)
    task_gpus, may_leave = np.array([task.gpus for task in tasks]), np.array([t.may_leave for t in tasks])
    is_own = np.array([isinstance(vm, OwnMachine) for vm in vm_types], bool)
    columns = {
        (name, spot): np.array([_runtime(task.runtime_on(name), spot, order) for task in tasks])
        for name, spot in {(vm.gpu_type, vm.spot) for vm in vm_types}
    }
    runtime = np.zeros((len(tasks), len(vm_types)), np.int64)
    for column, vm in enumerate(vm_types):
        fits = (task_gpus <= vm.gpus) & (may_leave | is_own[column])
        runtime[:, column] = columns[vm.gpu_type, vm.spot] * fits
    if not runtime.any(axis=1).all():
        stuck = tasks[int(runtime.any(axis=1).argmin())]
        risk = ", or too often interrupted" if order.spot_risk else ""
        raise InvalidInputError(
            f'Every VM that task "{stuck.name}" can use is beyond a quota{risk}. '
            "Raise the quota, or give the task a runtime on another GPU type."
        )
    predecessors = [sorted({number[name] for name in task.after}) for task in tasks]
    links = [(earlier, later) for later, before in enumerate(predecessors) for earlier in before]
    free_after = np.zeros((len(vm_types), max(vm.lanes for vm in vm_types)), np.int64)
    for row, vm in zip(free_after, vm_types, strict=True):
        if isinstance(vm, OwnMachine):
            row[: vm.gpus] = vm.free_after
    # Only linked tasks care where they are, so without them one site stands for all.
    sites = {site_of(vm): vm for vm in (vm_types if links else vm_types[:1])}
    site_number = {site: index for index, site in enumerate(sites)}
    use = np.array([quota_use(vm, order) for vm in vm_types], np.int64).T
    return Tables(
        order,
        tasks,
        vm_types,
        runtime,
        np.maximum(task_gpus, 1),
        predecessors,
        vm_gpus=np.array([vm.lanes for vm in vm_types]),
        usd_per_second=np.array([vm.usd_per_hour / 3600 for vm in vm_types]),
        quota_use=np.ascontiguousarray(np.vstack([use, np.eye(len(vm_types), dtype=np.int64)[is_own]])),
        quota_limit=np.array([*(quota.limit for quota in order.quotas), *[1] * int(is_own.sum())], np.int64),
        is_own=is_own,
        free_after=free_after,
        site=np.array([site_number.get(site_of(vm), 0) for vm in vm_types]),
        usd_per_gb=np.array(
            [[order.transfer.per_gb(a, b) for b in sites.values()] for a in sites.values()], float
        ),
        output_gb=np.array([task.output_gb for task in tasks], float),
        links=np.array(links, np.int64).reshape(-1, 2).T,
    )


def make_schedule(tables: Tables, lease: Ints, vm_type: Ints, first_gpu: Ints, start: Ints) -> Schedule:
    """Prices the tasks' places and times, and numbers the leases from 0."""
    lease = np.unique(lease, return_inverse=True)[1]
    _, _, release, costs = _leases(tables, lease, vm_type, start)
    cost = float(costs.sum()) + tables.transfer_cost(vm_type)
    return Schedule(lease, vm_type, first_gpu, start, cost, int(release.max()))


def to_plan(tables: Tables, schedule: Schedule) -> Plan:
    types, launch, release, costs = _leases(tables, schedule.lease, schedule.vm_type, schedule.start)
    leases = {
        index: Lease(
            f"lease-{rank}",
            tables.vm_types[types[index]],
            int(launch[index]),
            int(release[index]),
            float(costs[index]),
        )
        for rank, index in enumerate(np.lexsort((-release, types, launch)).tolist(), start=1)
    }
    runs = {}
    for index, task in enumerate(tables.tasks):
        start, gpu = int(schedule.start[index]), int(schedule.first_gpu[index])
        end = start + int(tables.runtime[index, schedule.vm_type[index]])
        lease = leases[int(schedule.lease[index])]
        runs[task.name] = Run(task.name, lease.id, start, end, tuple(range(gpu, gpu + max(task.gpus, 1))))
    in_given_order = tuple(runs[task.name] for task in tables.order.tasks)
    transfer_cost = tables.transfer_cost(schedule.vm_type)
    return Plan(tuple(leases.values()), in_given_order, schedule.cost, schedule.makespan, transfer_cost)


def _leases(tables: Tables, lease: Ints, vm_type: Ints, start: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    """Each lease's VM type, launch, release and cost."""
    types, release = np.zeros((2, lease.max() + 1), np.int64)
    launch = np.full(len(types), np.iinfo(np.int64).max)
    types[lease] = vm_type
    np.minimum.at(launch, lease, start - tables.order.boot_time)
    np.maximum.at(release, lease, start + tables.runtime[np.arange(len(lease)), vm_type])
    return types, launch, release, tables.billed_seconds(release - launch) * tables.usd_per_second[types]


def _runtime(seconds: int, spot: bool, order: Order) -> int:
    return (
        spot_runtime(seconds, order.spot_risk, order.boot_time)
        if spot and seconds and order.spot_risk
        else seconds
    )
