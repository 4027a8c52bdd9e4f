"""An answer for a terminal, in plain ASCII but for the users' own names."""

from collections import defaultdict

from rich.cells import set_cell_size

from elastrain.base.units import count_of, format_duration
from elastrain_planner.checker import meets_deadline
from elastrain_planner.model import Answer, Order, Plan, Run
from elastrain_planner.wording import exact_duration, gpus_of, money, one_line

LEASE_HEADER = ("LEASE", "VM", "GPUS", "WHERE", "START", "END", "COST", "TASKS")
FRONT_HEADER = ("ENDS AFTER", "COST", "LEASES", "")
MOST_GANTT_ROWS = 40
_MOST_NAMES = 4
_BAR_WIDTH = 40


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
    lanes = [(lease, gpu) for lease in plan.leases for gpu in range(lease.vm_type.gpus)]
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


def front_rows(answer: Answer) -> list[tuple[str, ...]]:
    dearest = answer.front[0].cost
    return [
        (
            exact_duration(plan.makespan),
            money(plan.cost),
            str(len(plan.leases)),
            "#" * max(1, round(_BAR_WIDTH * plan.cost / dearest)) + " this plan" * (plan == answer.plan),
        )
        for plan in answer.front
    ]


def summary_lines(order: Order, answer: Answer) -> list[str]:
    plan = answer.plan
    cost = f"{money(plan.cost)} for {count_of(len(plan.runs), 'task')} on {count_of(len(plan.leases), 'VM')}"
    if order.budget:
        cost += f" (budget {money(order.budget)})"
    ends = exact_duration(plan.makespan)
    if order.deadline:
        ends += f" (deadline {exact_duration(order.deadline)})"
    if not meets_deadline(order, plan) or (order.budget and not order.deadline and not answer.shortfall):
        soonest = answer.makespan_lower_bound
        ends += (
            ", the soonest possible"
            if soonest == plan.makespan
            else f"; lower bound {exact_duration(soonest)}"
        )
    saving = answer.per_task_cost - plan.cost
    compared = f"{money(abs(round(saving, 9)))} ({abs(saving) / answer.per_task_cost:.1%})"
    compared += " less" if saving > -1e-9 else " more"
    gap = plan.cost / answer.lower_bound - 1
    nearness = "this plan is the cheapest" if gap < 5e-5 else f"the gap to the cheapest is at most {gap:.2%}"
    lines = [
        f"Cost:         {cost}",
        f"Ends after:   {ends}",
        f"Saving:       {compared} than one VM a task, at {money(answer.per_task_cost)}",
        f"Lower bound:  {money(answer.lower_bound)}, so {nearness}",
    ]
    if any(lease.vm_type.spot for lease in plan.leases):
        lines.append(
            "Spot:         times and costs include the expected loss from interruptions; real ones vary"
        )
    return lines


def _runs_by_lease(plan: Plan) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for run in sorted(plan.runs, key=lambda run: run.start):
        runs[run.lease].append(run)
    return runs
