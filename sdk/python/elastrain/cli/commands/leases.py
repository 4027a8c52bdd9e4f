"""`elastrain leases`: the plans that were applied, their VMs, and their real cost beside the planned."""

from typing import Annotated

import typer

from elastrain import AppliedPlan, ElastrainError
from elastrain.base.units import format_duration
from elastrain.cli.output import JsonFlag, plain, print_json, print_table, say
from elastrain.cli.targets import connect

leases = typer.Typer()

PlanId = Annotated[str, typer.Argument(metavar="PLAN", show_default=False)]


@leases.callback(invoke_without_command=True)
def list_plans(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the applied plans, with their real cost beside the planned. For admins."""
    if context.invoked_subcommand:
        return None
    with connect() as client:
        plans = client.leases.plans()
    if as_json:
        return print_json(plans)
    if not plans:
        return say(
            "No plan has been applied. `elastrain plan TASKS.yaml --prices VMS.csv --apply` does that."
        )
    rows = []
    for plan in plans:
        done = sum(task.state == "succeeded" for task in plan.tasks)
        up = sum(lease.state not in ("planned", "released") for lease in plan.leases)
        money = map(_money, (plan.planned_cost, plan.cost, plan.limit))
        rows.append([plan.id, plan.state, f"{done} of {len(plan.tasks)}", up, *money, plan.reason])
    return print_table(["PLAN", "STATE", "TASKS DONE", "VMS UP", "PLANNED", "REAL", "LIMIT", "REASON"], rows)


@leases.command()
def show(plan: PlanId, as_json: JsonFlag = False) -> None:
    """Show a plan's VMs and tasks."""
    with connect() as client:
        print_plan(client.leases.plan(plan), as_json)


@leases.command()
def wait(plan: PlanId, as_json: JsonFlag = False) -> None:
    """Follow a plan until its VMs are gone. It exits with 0 only if every task succeeded."""
    with connect() as client:
        ended = client.leases.wait(plan, say)
    print_plan(ended, as_json)
    require_success(ended)


@leases.command()
def cancel(
    plan: PlanId,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return before its VMs are gone.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Release a plan's VMs and cancel its tasks. Jobs that it took from the queue go back there."""
    with connect() as client:
        cancelled = client.leases.cancel(plan)
        if cancelled.state == "running":
            say("The planner service now releases its VMs. If it is down, their timers end them.")
        print_plan(cancelled if no_wait else client.leases.wait(plan, say), as_json)


def require_success(plan: AppliedPlan) -> None:
    if plan.state != "succeeded":
        raise ElastrainError(f"Plan {plan.id} did not succeed. {plan.reason}")


def print_plan(plan: AppliedPlan, as_json: bool) -> None:
    if as_json:
        return print_json(plan)
    print_table(
        ["LEASE", "VM", "WHERE", "STATE", "PLANNED", "REAL", "REASON"],
        [
            [
                lease.id,
                lease.instance_type,
                f"{lease.cloud} {lease.region}".strip(),
                lease.state,
                f"{_money(lease.planned_cost)} for {format_duration(lease.planned_seconds)}",
                f"{_money(lease.cost)} for {format_duration(lease.seconds)}",
                lease.reason,
            ]
            for lease in plan.leases
        ],
    )
    print()
    rows = [[task.job, task.state, task.lease or "-", task.name] for task in plan.tasks]
    print_table(["JOB", "STATE", "LEASE", "TASK"], rows)
    so_far = " so far" if plan.state == "running" else ""
    trial = " The local provider bills nothing." if plan.provider == "local" else ""
    return print(
        "",
        plain(f"State:  {plan.state}. {plan.reason}"),
        f"Cost:   {_money(plan.cost)}{so_far}, against {_money(plan.planned_cost)} planned and a limit "
        f"of {_money(plan.limit)}.{trial}",
        f"Time:   {format_duration(plan.seconds)}{so_far}, against "
        f"{format_duration(plan.planned_seconds)} planned.",
        sep="\n",
    )


def _money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 or dollars == 0 else f"${dollars:.2g}"
