"""Refuses an order that no plan can serve, or that is beyond the planner's limits, and says why."""

import difflib
import graphlib
from collections.abc import Collection

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import count_of, format_duration
from elastrain_planner import model
from elastrain_planner.model import Options, Order, Quota, Task, VmType

_LONGEST = format_duration(model.MAX_SECONDS)


def validate(order: Order, options: Options) -> None:
    _check_sizes(order)
    _check_terms(order)
    _check_options(options)
    for vm in (*order.vm_types, *order.own):
        _check_vm_type(vm)
    for quota in order.quotas:
        _check_quota(quota, order.vm_types)
    check_regions(order)
    _check_tasks(order.tasks)
    _check_every_task_has_a_vm(order)


def check_regions(order: Order) -> None:
    regions = {vm.region for vm in order.vm_types}
    for region in order.regions:
        if region.casefold() not in {name.casefold() for name in regions}:
            raise InvalidInputError(f'No price is for the region "{region}". {suggestion(region, regions)}')


def suggestion(typed: str, known: Collection[str]) -> str:
    """The name that was probably meant, or else those that there are."""
    by_case = {name.casefold(): name for name in sorted(known) if name}
    close = difflib.get_close_matches(typed.casefold(), by_case, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {by_case[close[0]]}?"
    names = list(by_case.values())
    return f"There are: {', '.join(names[:20]) or 'none'}{', ...' if len(names) > 20 else '.'}"


def _task_error(task: Task, message: str) -> InvalidInputError:
    return InvalidInputError(f'{task.place}{": " if task.place else ""}task "{task.name}" {message}')


def _check_sizes(order: Order) -> None:
    if not order.tasks:
        raise InvalidInputError("There are no tasks to plan. Give at least one.")
    for count, limit, noun in [
        (len(order.tasks), model.MAX_TASKS, "tasks"),
        (sum(len(task.after) for task in order.tasks), 20 * model.MAX_TASKS, "names in `after`"),
        (len(order.vm_types), model.MAX_VM_TYPES, "VM types"),
        (len(order.own), model.MAX_OWN_MACHINES, "own machines"),
        (len(order.quotas), model.MAX_QUOTAS, "quotas"),
    ]:
        if count > limit:
            raise InvalidInputError(f"There are {count} {noun}, and the limit is {limit}. Give fewer.")


def _check_terms(order: Order) -> None:
    times = [("deadline", order.deadline, 1), ("boot time", order.boot_time, 0)]
    if order.spot_risk:
        times.append(("interruption interval", order.spot_risk.interruption_interval, 1))
        times.append(("checkpoint interval", order.spot_risk.checkpoint_interval, 1))
    for name, seconds, least in times:
        if seconds is not None and not least <= seconds <= model.MAX_SECONDS:
            raise InvalidInputError(f"The {name} is {seconds}s. It must be from {least}s to {_LONGEST}.")
    if order.budget is not None and not 0 < order.budget < 1e15:
        raise InvalidInputError(f"The budget is {order.budget:g}. It must be a number of dollars above zero.")
    if not 0 <= order.margin <= 10:
        raise InvalidInputError(f"The margin is {order.margin:.0%}. It must be from 0% to 1000%.")
    for price in vars(order.transfer).values():
        if not 0 <= price <= 100:
            raise InvalidInputError(f"Moving a GB costs {price:g} dollars. Give a price from 0 to 100.")


def _check_options(options: Options) -> None:
    if options.time_limit is not None and not 0 < options.time_limit <= model.MAX_TIME_LIMIT:
        longest = format_duration(model.MAX_TIME_LIMIT)
        raise InvalidInputError(
            f"The time limit is {options.time_limit:g}s. It must be above zero and at most {longest}."
        )
    if options.iterations is not None and options.iterations < 1:
        raise InvalidInputError(f"The number of iterations is {options.iterations}. It must be 1 or more.")


def _check_vm_type(vm: VmType) -> None:
    if not (vm.gpu_type != model.CPU) <= vm.gpus <= model.MAX_GPUS_PER_VM:
        raise InvalidInputError(
            f'VM type "{vm.instance_type}" has {vm.gpus} GPUs. It must have 1 to {model.MAX_GPUS_PER_VM}.'
        )
    if not 0 <= vm.usd_per_hour <= model.MAX_USD_PER_HOUR:
        raise InvalidInputError(
            f'VM type "{vm.instance_type}" costs {vm.usd_per_hour:g} dollars an hour. '
            f"Give a price from 0 to {model.MAX_USD_PER_HOUR}."
        )


def _check_quota(quota: Quota, vm_types: Collection[VmType]) -> None:
    place = quota.place or "A quota"
    if quota.limit < 0:
        raise InvalidInputError(f"{place}: the limit is {quota.limit}. It must be 0 or more.")
    # A misspelt name would match nothing, and so silently lift the limit.
    for key in ("cloud", "region", "instance_type", "gpu_type"):
        if typed := getattr(quota, key):
            known = {getattr(vm, key) for vm in vm_types}
            if typed.casefold() not in {name.casefold() for name in known}:
                raise InvalidInputError(
                    f'{place}: no price is for {key} "{typed}". {suggestion(typed, known)}'
                )


def _check_tasks(tasks: Collection[Task]) -> None:
    by_name: dict[str, Task] = {}
    for task in tasks:
        if not task.name.strip():
            raise _task_error(task, "has no name. Give each task one.")
        if task.name in by_name:
            raise _task_error(task, "is named twice. Give each task its own name.")
        by_name[task.name] = task
        if task.gpus < 0:
            raise _task_error(task, f"asks for {task.gpus} GPUs. It needs 0 or more.")
        if not 0 <= task.output_gb <= model.MAX_OUTPUT_GB:
            raise _task_error(
                task, f"has an output of {task.output_gb:g} GB. The limit is {model.MAX_OUTPUT_GB:,.0f}."
            )
        if not task.runtimes:
            raise _task_error(task, "has no runtime. Write, say, `runtime: {V100: 2h}`.")
        if len({gpu_type.casefold() for gpu_type in task.runtimes}) < len(task.runtimes):
            raise _task_error(task, f"names a GPU type twice among {', '.join(task.runtimes)}. Keep one.")
        for gpu_type, seconds in task.runtimes.items():
            if not 0 < seconds <= model.MAX_SECONDS:
                raise _task_error(task, f"runs {seconds}s on {gpu_type}. A runtime is from 1s to {_LONGEST}.")
    for task in tasks:
        for name in task.after:
            if name not in by_name:
                raise _task_error(task, f'is after "{name}", which is no task. {suggestion(name, by_name)}')
    try:
        graphlib.TopologicalSorter({task.name: task.after for task in tasks}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        message = f"waits for itself in a cycle: {' after '.join(cycle)}. Remove one `after`."
        raise _task_error(by_name[cycle[0]], message) from None


def _check_every_task_has_a_vm(order: Order) -> None:
    offered = order.allowed_vm_types()
    largest: dict[str, int] = {}
    for vm in offered:
        largest[vm.gpu_type.casefold()] = max(vm.gpus, largest.get(vm.gpu_type.casefold(), 0))
    for task in order.tasks:
        if offered and not task.gpus and task.runtime_on(model.CPU):
            continue
        sizes = [largest[name.casefold()] for name in task.runtimes if name.casefold() in largest]
        names = " or ".join(task.runtimes)
        if not sizes:
            usable = {name.casefold() for name in task.runtimes}
            for vm in order.vm_types:
                if vm.gpu_type.casefold() in usable:
                    offer = f"{vm.gpu_type} {'as spot ' if vm.spot else ''}in {vm.region or 'any region'}"
                    message = f"runs on {names}, which has no price that is allowed. Allow {offer}."
                    raise _task_error(task, message)
            hint = suggestion(next(iter(task.runtimes)), {vm.gpu_type for vm in offered})
            raise _task_error(task, f"runs on {names}, and there is no price for such a GPU. {hint}")
        if task.gpus > max(sizes):
            raise _task_error(
                task,
                f"needs {task.gpus} GPUs on one VM, and the largest with {names} has "
                f"{count_of(max(sizes), 'GPU')}. Ask for fewer, or add prices.",
            )
