"""An order as arrays: the VM types worth leasing, and tasks numbered so that each follows its `after`."""

import graphlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from elastrain.base.errors import InvalidInputError
from elastrain_planner.model import MAX_SECONDS, Lease, Order, Plan, Run, SpotRisk, Task, VmType

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MAX_USEFUL_VM_TYPES = 500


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
    quota_limit: Ints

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
        return int((self.runtime.max(axis=1) + self.order.boot_time).sum())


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
    vm_types = _useful_vm_types(order)
    task_gpus = np.array([task.gpus for task in tasks])
    runtimes = [{name.casefold(): seconds for name, seconds in task.runtimes.items()} for task in tasks]
    columns = {
        (name, spot): np.array([_expected_runtime(row.get(name, 0), spot, order) for row in runtimes])
        for name, spot in {(vm.gpu_type.casefold(), vm.spot) for vm in vm_types}
    }
    runtime = np.zeros((len(tasks), len(vm_types)), np.int64)
    for column, vm in enumerate(vm_types):
        runtime[:, column] = columns[vm.gpu_type.casefold(), vm.spot] * (task_gpus <= vm.gpus)
    if not runtime.any(axis=1).all():
        stuck = tasks[int(runtime.any(axis=1).argmin())]
        risk = ", or too often interrupted" if order.spot_risk else ""
        raise InvalidInputError(
            f'Every VM that task "{stuck.name}" can use is beyond a quota{risk}. '
            "Raise the quota, or give the task a runtime on another GPU type."
        )
    return Tables(
        order,
        tasks,
        vm_types,
        runtime,
        task_gpus,
        predecessors=[sorted({number[name] for name in task.after}) for task in tasks],
        vm_gpus=np.array([vm.gpus for vm in vm_types]),
        usd_per_second=np.array([vm.usd_per_hour / 3600 for vm in vm_types]),
        quota_use=np.array([_quota_use(vm, order) for vm in vm_types], np.int64).T.copy(),
        quota_limit=np.array([quota.limit for quota in order.quotas], np.int64),
    )


def make_schedule(tables: Tables, lease: Ints, vm_type: Ints, first_gpu: Ints, start: Ints) -> Schedule:
    """Prices the tasks' places and times, and numbers the leases from 0."""
    lease = np.unique(lease, return_inverse=True)[1]
    _, _, release, costs = _leases(tables, lease, vm_type, start)
    return Schedule(lease, vm_type, first_gpu, start, float(costs.sum()), int(release.max()))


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
        runs[task.name] = Run(task.name, lease.id, start, end, tuple(range(gpu, gpu + task.gpus)))
    in_given_order = tuple(runs[task.name] for task in tables.order.tasks)
    return Plan(tuple(leases.values()), in_given_order, schedule.cost, schedule.makespan)


def _leases(tables: Tables, lease: Ints, vm_type: Ints, start: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    """Each lease's VM type, launch, release and cost."""
    types, release = np.zeros((2, lease.max() + 1), np.int64)
    launch = np.full(len(types), np.iinfo(np.int64).max)
    types[lease] = vm_type
    np.minimum.at(launch, lease, start - tables.order.boot_time)
    np.maximum.at(release, lease, start + tables.runtime[np.arange(len(lease)), vm_type])
    return types, launch, release, tables.billed_seconds(release - launch) * tables.usd_per_second[types]


def _quota_use(vm: VmType, order: Order) -> tuple[int, ...]:
    return tuple((vm.gpus if q.counts_gpus else 1) if q.matches(vm) else 0 for q in order.quotas)


def _useful_vm_types(order: Order) -> list[VmType]:
    """Drops each VM type for which another has the same GPUs, costs no more and takes no more quota."""
    wanted = {name.casefold() for task in order.tasks for name in task.runtimes}
    quotas_of_kept: dict[tuple[str, int, bool], list[set[int]]] = {}
    useful = []
    for vm in sorted(order.allowed_vm_types(), key=lambda vm: vm.usd_per_hour):
        if vm.gpu_type.casefold() not in wanted:
            continue
        use = _quota_use(vm, order)
        if any(amount > quota.limit for amount, quota in zip(use, order.quotas, strict=True)):
            continue
        quotas = {index for index, amount in enumerate(use) if amount}
        rivals = quotas_of_kept.setdefault((vm.gpu_type.casefold(), vm.gpus, vm.spot), [])
        if not any(rival <= quotas for rival in rivals):
            rivals.append(quotas)
            useful.append(vm)
        if len(useful) > MAX_USEFUL_VM_TYPES:
            raise InvalidInputError(
                f"More than {MAX_USEFUL_VM_TYPES} VM types differ in their GPUs or quotas, "
                "which is the limit. Name fewer GPU types, regions or quotas."
            )
    return useful


def _expected_runtime(seconds: int, spot: bool, order: Order) -> int:
    """0 if the task would practically never end."""
    if not (spot and seconds and order.spot_risk):
        return seconds
    try:
        expected = _with_interruptions(seconds, order.spot_risk, order.boot_time)
    except OverflowError:
        return 0
    return math.ceil(expected) if expected <= MAX_SECONDS else 0


def _with_interruptions(seconds: int, risk: SpotRisk, boot_time: int) -> float:
    """Interruptions come at random. Each costs a boot, and the work since the last checkpoint."""
    mean = risk.interruption_interval
    stretches, rest = divmod(seconds, risk.checkpoint_interval)
    failures = math.expm1(rest / mean)
    if stretches:
        failures += stretches * math.expm1(risk.checkpoint_interval / mean)
    return failures * mean * math.exp(boot_time / mean)
