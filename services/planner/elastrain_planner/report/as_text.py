"""An answer for a terminal, in plain ASCII but for the users' own names."""

import math
from collections import defaultdict

from rich.cells import set_cell_size

from elastrain.base.units import count_of, format_duration
from elastrain_planner.checker import keeps_margin, meets_deadline
from elastrain_planner.model import Answer, Order, Plan, Run, Task
from elastrain_planner.spot import CONFIDENCE
from elastrain_planner.wording import date_in, exact_duration, gpus_of, money, one_line

LEASE_HEADER = ("LEASE", "VM", "GPUS", "WHERE", "START", "END", "COST", "TASKS")
FRONT_HEADER = ("ENDS AFTER", "FOR A DEADLINE OF", "COST", "LEASES", "WAITING SAVES", "")
MOST_GANTT_ROWS = 40
_MOST_NAMES = 4
_BAR_WIDTH = 20
_DAY = 86400


def lease_rows(plan: Plan) -> list[tuple[str, ...]]:
    runs = _runs_by_lease(plan)
    rows = []
    for lease in plan.leases:
        vm, names = lease.vm_type, [run.task for run in runs[lease.id]]
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [f"and {len(names) - _MOST_NAMES + 1} more"]
        where = f"{vm.cloud} {vm.region}".strip()
        times = map(format_duration, (lease.start, lease.end))
        rows.append(
            (lease.id, vm.instance_type, gpus_of(vm), where, *times, money(lease.cost), ", ".join(names))
        )
    return rows


def gantt_lines(plan: Plan, width: int) -> list[str]:
    """One line for each GPU. Dots are paid for but idle; a task runs from its `[` to the end of its `=`."""
    runs = _runs_by_lease(plan)
    lanes = [(lease, gpu) for lease in plan.leases for gpu in range(lease.vm_type.lanes)]
    margin = len(plan.leases[-1].id) + 1
    columns = max(20, width - margin - 2)

    def column(seconds: int) -> int:
        return round(seconds / plan.makespan * columns)

    lines = []
    for lease, gpu in lanes[:MOST_GANTT_ROWS]:
        line, drawn = " " * column(lease.start), column(lease.start)
        for run in (run for run in runs[lease.id] if gpu in run.gpu_indexes):
            start, end = column(run.start), column(run.end)
            line += "." * (start - drawn) + set_cell_size(
                f"[{one_line(run.task)}{'=' * columns}", end - start
            )
            drawn = end
        line += "." * (column(lease.end) - drawn) + " " * (columns - column(lease.end))
        lines.append(f"{lease.id if gpu == 0 else '':<{margin}}|{line}|")
    lines.append(f"{'':<{margin}}0s{format_duration(plan.makespan):>{columns}}")
    if len(lanes) > MOST_GANTT_ROWS:
        lines.append(
            f"{count_of(len(lanes) - MOST_GANTT_ROWS, 'more GPU')}: --chart plan.svg draws them all."
        )
    return lines


def front_rows(order: Order, answer: Answer, now: float) -> list[tuple[str, ...]]:
    """Cost against deadline. What waiting saves is counted from the row above."""
    dearest = answer.front[0].cost or 1
    unit, per = (_DAY, "a day") if answer.front[-1].makespan >= 2 * _DAY else (3600, "an hour")
    rows: list[tuple[str, ...]] = []
    for sooner, plan in zip((None, *answer.front), answer.front, strict=False):
        saving = ""
        if sooner:
            wait = (plan.makespan - sooner.makespan) * (1 + order.margin)
            saved = sooner.cost - plan.cost
            # A rate for a whole day, from a wait of minutes, could be more than the plan costs.
            rate = f"{money(saved * unit / wait)} {per}" if wait > unit else ""
            saving = f"{money(saved)} in {format_duration(wait)}{f', or {rate}' if rate else ''}"
        bar = "#" * max(1, round(_BAR_WIDTH * plan.cost / dearest)) + " this plan" * (plan == answer.plan)
        deadline = date_in(plan.makespan * (1 + order.margin), now)
        rows.append(
            (exact_duration(plan.makespan), deadline, money(plan.cost), str(len(plan.rented)), saving, bar)
        )
    return rows


def summary_lines(order: Order, answer: Answer, now: float) -> list[str]:
    plan = answer.plan
    cost = f"{money(plan.cost)} for {count_of(len(plan.runs), 'task')} on {count_of(len(plan.rented), 'VM')}"
    if own := {lease.vm_type for lease in plan.leases} & set(order.own):
        cost += f" and {count_of(len(own), 'own machine')}"
    if order.budget:
        cost += f" (budget {money(order.budget)})"
    ends = exact_duration(plan.makespan)
    if order.deadline:
        ends += (
            f" (deadline {exact_duration(order.deadline)}, at {date_in(order.deadline, now, with_zone=True)})"
        )
    if not meets_deadline(order, plan) or (order.budget and not order.deadline and not answer.shortfall):
        soonest = answer.makespan_lower_bound
        ends += (
            ", the soonest possible"
            if soonest == plan.makespan
            else f"; lower bound {exact_duration(soonest)}"
        )
    saving = answer.per_task_cost - plan.cost
    compared = (
        f"{money(abs(round(saving, 9)))} ({abs(saving) / (answer.per_task_cost or plan.cost or 1):.1%})"
    )
    compared += " less" if saving > -1e-9 else " more"
    excess = plan.cost - answer.lower_bound
    gap = f"{excess / answer.lower_bound:.2%}" if excess < answer.lower_bound else money(excess)
    nearness = (
        "this plan is the cheapest"
        if excess <= 5e-5 * plan.cost
        else f"the gap to the cheapest is at most {gap}"
    )
    lines = [
        f"Cost:         {cost}",
        f"Ends after:   {ends}",
        f"Saving:       {compared} than one VM a task, at {money(answer.per_task_cost)}",
        f"Lower bound:  {money(answer.lower_bound)}, so {nearness}",
    ]
    if order.deadline and meets_deadline(order, plan):
        lines.insert(2, f"Margin:       {_margin(order, plan, order.deadline)}")
    if plan.transfer_cost:
        lines.append(
            f"Moving data:  {money(plan.transfer_cost)} of the cost; a task with no `output_size` is taken "
            f"to leave {Task.output_gb:g} GB"
        )
    if any(lease.vm_type.spot for lease in plan.leases):
        lines.append(f"Spot:         each task has time for the interruptions of {CONFIDENCE:.0%} of runs")
    if free := sorted({lease.vm_type.instance_type for lease in plan.rented if not lease.cost}):
        lines.append(f"Free:         {one_line(', '.join(free))}, priced at 0; only a quota limits how many")
    return lines


def _margin(order: Order, plan: Plan, deadline: int) -> str:
    slack = f"everything may take {math.floor(100 * (deadline / plan.makespan - 1) + 1e-6)}% longer"
    if keeps_margin(order, plan):
        return f"{slack} (at least {100 * order.margin:g}%, by --margin)"
    within = " within the budget" if order.budget else ""
    return f"{slack}; no plan was found that keeps {100 * order.margin:g}%{within}, so this is the fastest"


def _runs_by_lease(plan: Plan) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for run in sorted(plan.runs, key=lambda run: run.start):
        runs[run.lease].append(run)
    return runs
