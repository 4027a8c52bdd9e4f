"""An order from a task file and price lists, with a warning for each GPU type that has no price."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from elastrain_planner.files.prices import read_prices
from elastrain_planner.files.tasks import read_tasks
from elastrain_planner.model import CPU, DEFAULT_MARGIN, Order
from elastrain_planner.quote import priced_type
from elastrain_planner.validation import suggestion


def read_order(
    task_file: Path | None,
    price_sources: Sequence[str],
    now: float | None = None,
    overridden: Collection[str] = (),
) -> tuple[Order, list[str]]:
    order = read_tasks(task_file, now, overridden) if task_file else Order((), (), margin=DEFAULT_MARGIN)
    lists = [read_prices(source) for source in price_sources]
    vm_types = [vm for prices in lists for vm in prices.vm_types]
    if any(not task.gpus for task in order.tasks):
        vm_types += [vm for prices in lists for vm in prices.without_gpus]
    named = {name for task in order.tasks for name in task.runtimes}
    own = (replace(each, gpu_type=priced_type(each.gpu_type, named) or each.gpu_type) for each in order.own)
    order = replace(order, vm_types=tuple(vm_types), own=tuple(own))
    left_out = {gpu_type: reason for prices in lists for gpu_type, reason in prices.left_out.items()}
    priced = {vm.gpu_type for vm in order.vm_types}
    on_demand = {vm.gpu_type.casefold() for vm in (*order.vm_types, *order.own) if not vm.spot}
    spot = {vm.gpu_type.casefold() for vm in order.vm_types if vm.spot}

    warnings: dict[str, str] = {}
    if unusable := sorted(set().union(*(prices.unusable for prices in lists))):
        warnings[""] = f"TensorFlow cannot use {', '.join(unusable)}, so those VMs are left out."
    nameless = sum(any(not vm.cloud for vm in prices.vm_types) for prices in lists)
    if nameless > 1 and any(task.after for task in order.tasks):
        warnings["/"] = (
            f"{nameless} price lists name no cloud, so data moves between them as within one cloud. "
            "If they are of several, save each as CLOUD/vms.csv."
        )
    for task in order.tasks:
        for gpu_type in task.runtimes:
            key = gpu_type.casefold()
            if key in on_demand or key in warnings or (key == CPU.casefold() and not task.gpus):
                continue
            if key in spot:
                warnings[key] = f'{task.place}: the GPU type "{gpu_type}" has only a spot price.'
            else:
                cause = f"{left_out[key]}." if key in left_out else suggestion(gpu_type, priced)
                warnings[key] = f'{task.place}: there is no price for the GPU type "{gpu_type}". {cause}'
    return order, list(warnings.values())
