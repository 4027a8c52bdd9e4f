"""What it would cost to run the cluster's waiting jobs on leased VMs, one for each."""

from collections.abc import Sequence

from elastrain.units import count_of
from elastrain.v1.scheduling_service_pb2 import Snapshot
from elastrain_planner.model import MAX_SECONDS, MAX_TASKS, Algorithm, Options, Order, Task, VmType
from elastrain_planner.wording import money


def waiting_tasks(snapshot: Snapshot, vm_types: Sequence[VmType]) -> tuple[Task, ...]:
    """Jobs that wait for devices and that some VM can run. A job's time limit stands for its runtime."""
    tasks = []
    for demand in snapshot.jobs:
        spec, gpus = demand.job.spec, demand.min_workers * demand.job.spec.gpus
        if demand.job.workers or not gpus or not 0 < spec.time_limit.seconds <= MAX_SECONDS:
            continue
        wanted = {name.casefold() for name in spec.gpu_types}
        usable = {vm.gpu_type for vm in vm_types if vm.gpus >= gpus and not vm.spot}
        if types := sorted(name for name in usable if not wanted or name.casefold() in wanted):
            tasks.append(Task(f"job {demand.job.id}", dict.fromkeys(types, spec.time_limit.seconds), gpus))
    return tuple(tasks[:MAX_TASKS])


def quote(tasks: tuple[Task, ...], vm_types: Sequence[VmType]) -> str:
    from elastrain_planner.planning import make_plan  # it loads Numba, which an idle planner can do without

    plan = make_plan(Order(tasks, tuple(vm_types)), Options(algorithm=Algorithm.PER_TASK)).plan
    return (
        f"Leasing a VM for each of {count_of(len(tasks), 'waiting job')} would cost {money(plan.cost)}, "
        "if each ran to its time limit."
    )
