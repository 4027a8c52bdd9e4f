"""Which of the VM types on offer a search needs to look at."""

from collections.abc import Iterable

from elastrain.base.errors import InvalidInputError
from elastrain_planner.model import Order, OwnMachine, VmType

MAX_USEFUL_VM_TYPES = 500
_MOST_HOMES = 6  # the regions of which every kind of VM is kept, so that linked tasks can stay in one

Site = tuple[str, str]


def site_of(vm: VmType) -> Site:
    """Within one, data moves for nothing."""
    return vm.cloud, vm.region


def quota_use(vm: VmType, order: Order) -> tuple[int, ...]:
    return tuple((vm.gpus if q.counts_gpus else 1) if q.matches(vm) else 0 for q in order.quotas)


def useful_vm_types(order: Order) -> list[VmType]:
    """The own machines, the cheapest VM of each kind, and those of the best regions for linked tasks."""
    usable = order.usable_vm_types()
    offers = [
        vm
        for vm in sorted(usable, key=lambda vm: vm.usd_per_hour)
        if not isinstance(vm, OwnMachine)
        and all(use <= quota.limit for use, quota in zip(quota_use(vm, order), order.quotas, strict=True))
    ]
    useful = dict.fromkeys(_cheapest_of_each_kind(offers, order))
    read = {name for task in order.tasks for name in task.after}
    if any(task.output_gb and task.name in read for task in order.tasks):
        sites: dict[Site, list[VmType]] = {}
        for vm in offers:
            sites.setdefault(site_of(vm), []).append(vm)
        for home in sorted(sites.values(), key=lambda home: _cost_at(home, order))[:_MOST_HOMES]:
            more = useful | dict.fromkeys(_cheapest_of_each_kind(home, order))
            useful = more if len(more) <= MAX_USEFUL_VM_TYPES else useful
    return [*(vm for vm in usable if isinstance(vm, OwnMachine)), *useful]


def _cheapest_of_each_kind(offers: Iterable[VmType], order: Order) -> list[VmType]:
    """Drops each VM type for which an earlier one has the same GPUs and takes no more quota."""
    quotas_of_kept: dict[tuple[str, int, bool], list[set[int]]] = {}
    useful = []
    for vm in offers:
        quotas = {index for index, amount in enumerate(quota_use(vm, order)) if amount}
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


def _cost_at(offers: list[VmType], order: Order) -> tuple[int, float]:
    """How many tasks these offers cannot serve, and the price of the others' work."""
    rates: dict[str, float] = {}
    widest: dict[str, int] = {}
    for vm in offers:
        name = vm.gpu_type.casefold()
        rates[name] = min(vm.usd_per_hour / vm.lanes, rates.get(name, vm.usd_per_hour))
        widest[name] = max(vm.gpus, widest.get(name, 0))
    costs = [
        min(
            (
                seconds * max(task.gpus, 1) * rates[name.casefold()]
                for name, seconds in task.runtimes.items()
                if task.gpus <= widest.get(name.casefold(), -1)
            ),
            default=None,
        )
        for task in order.tasks
    ]
    return costs.count(None), sum(filter(None, costs))
