"""Checks a plan against its order, from first principles. It shares only the data types with the search."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from elastrain_planner.model import Billing, Lease, Order, OwnMachine, Plan, Run


def find_faults(order: Order, plan: Plan) -> list[str]:
    """Why the plan could not be carried out at its stated cost and time. Empty if it can."""
    if faults := list(_naming_faults(order, plan)):
        return faults
    checks = (_lease_faults, _run_faults, _overlap_faults, _quota_faults, _transfer_faults)
    return [fault for check in checks for fault in check(order, plan)]


def meets_deadline(order: Order, plan: Plan) -> bool:
    return order.deadline is None or plan.makespan <= order.deadline


def keeps_margin(order: Order, plan: Plan) -> bool:
    return order.aim is None or plan.makespan <= order.aim


def meets_budget(order: Order, plan: Plan) -> bool:
    return order.budget is None or plan.cost <= order.budget + 1e-9


def _naming_faults(order: Order, plan: Plan) -> Iterator[str]:
    if Counter(run.task for run in plan.runs) != Counter(task.name for task in order.tasks):
        yield "the plan does not run each task exactly once"
    if Counter(lease.id for lease in plan.leases) != Counter({run.lease for run in plan.runs}):
        yield "the leases are not exactly those that the tasks name"


def _lease_faults(order: Order, plan: Plan) -> Iterator[str]:
    offered = set(order.allowed_vm_types())
    for lease in plan.leases:
        if lease.vm_type not in offered:
            yield f"{lease.id} is of a type that is not on offer"
        if lease.start < 0:
            yield f"{lease.id} starts in the past"
        seconds = lease.end - lease.start
        hours = math.ceil(seconds / 3600) if order.billing is Billing.HOURLY else max(seconds, 60) / 3600
        if not math.isclose(lease.cost, hours * lease.vm_type.usd_per_hour):
            yield f"{lease.id} is billed wrongly"
    if not math.isclose(plan.cost, plan.transfer_cost + sum(lease.cost for lease in plan.leases)):
        yield "the cost is not the sum of the leases' costs"
    if plan.makespan != max(run.end for run in plan.runs):
        yield "the makespan is not the end of the last task"


def _run_faults(order: Order, plan: Plan) -> Iterator[str]:
    leases = {lease.id: lease for lease in plan.leases}
    runs = {run.task: run for run in plan.runs}
    for task in order.tasks:
        run = runs[task.name]
        lease = leases[run.lease]
        vm = lease.vm_type
        runtime = task.runtime_on(vm.gpu_type)
        if not runtime or task.gpus > vm.gpus or not (task.may_leave or isinstance(vm, OwnMachine)):
            yield f"{task.name} cannot run on the GPUs of {lease.id}"
        elif run.end - run.start < _time_needed(order, lease, runtime) - 1e-3:
            yield f"{task.name} is given too little time"
        if len(set(run.gpu_indexes) & set(range(vm.lanes))) != max(task.gpus, 1):
            yield f"{task.name} is not given its number of GPUs"
        if run.start < lease.start + order.boot_time or run.end > lease.end:
            yield f"{task.name} runs while {lease.id} is not up"
        if isinstance(vm, OwnMachine) and any(run.start < vm.free_after[gpu] for gpu in run.gpu_indexes):
            yield f"{task.name} starts before its GPUs on {vm.instance_type} are free"
        for name in task.after:
            if run.start < runs[name].end:
                yield f"{task.name} starts before {name} ends"


def _time_needed(order: Order, lease: Lease, runtime: int) -> float:
    if not lease.vm_type.spot or order.spot_risk is None:
        return runtime
    rate = 1 / order.spot_risk.interruption_interval

    def expected(stretch: int) -> float:
        return (math.exp(rate * (order.boot_time + stretch)) - math.exp(rate * order.boot_time)) / rate

    stretch = min(runtime, order.spot_risk.checkpoint_interval)
    return runtime // stretch * expected(stretch) + expected(runtime % stretch)


def _overlap_faults(order: Order, plan: Plan) -> Iterator[str]:
    on_gpu: defaultdict[tuple[object, int], list[Run]] = defaultdict(list)
    own = {lease.id: lease.vm_type for lease in plan.leases if isinstance(lease.vm_type, OwnMachine)}
    for run in sorted(plan.runs, key=lambda run: run.start):
        for gpu in run.gpu_indexes:
            on_gpu[own.get(run.lease, run.lease), gpu].append(run)
    for runs in on_gpu.values():
        for earlier, later in itertools.pairwise(runs):
            if later.start < earlier.end:
                yield f"{earlier.task} and {later.task} hold the same GPU at once"


def _quota_faults(order: Order, plan: Plan) -> Iterator[str]:
    for number, quota in enumerate(order.quotas, start=1):
        changes = []
        for lease in plan.leases:
            if quota.matches(lease.vm_type):
                amount = lease.vm_type.gpus if quota.counts_gpus else 1
                changes += [(lease.start, amount), (lease.end, -amount)]
        if max(itertools.accumulate(amount for _, amount in sorted(changes)), default=0) > quota.limit:
            yield f"quota {number} is passed"


def _transfer_faults(order: Order, plan: Plan) -> Iterator[str]:
    vm_types = {lease.id: lease.vm_type for lease in plan.leases}
    vm_of = {run.task: vm_types[run.lease] for run in plan.runs}
    sizes = {task.name: task.output_gb for task in order.tasks}
    transfers = {
        (name, vm_of[task.name].cloud, vm_of[task.name].region): (
            sizes[name] * order.transfer.per_gb(vm_of[name], vm_of[task.name])
        )
        for task in order.tasks
        for name in task.after
    }
    if not math.isclose(plan.transfer_cost, sum(transfers.values())):
        yield "moving data is billed wrongly"
