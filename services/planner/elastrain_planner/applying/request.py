"""A plan as the job manager takes it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from elastrain.base.errors import InvalidInputError
from elastrain.base.job_spec import MAX_NAME_CHARACTERS
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.lease_service_pb2 import CreateAppliedPlanRequest
from elastrain_planner.applying.spending import limit_of
from elastrain_planner.messages import plan_message, request_message
from elastrain_planner.model import Options, Order, Plan, Task
from elastrain_planner.wording import one_line


def job_specs(order: Order, workdir: Path) -> dict[str, JobSpec]:
    if not workdir.is_dir():
        raise InvalidInputError(f'workdir: "{workdir}" is not a folder.')
    return {task.name: _job_spec(task, workdir) for task in order.tasks}


def _job_spec(task: Task, workdir: Path) -> JobSpec:
    place = f'{task.place}: task "{task.name}"'
    if not task.command:
        raise InvalidInputError(f"{place} has no command, so there is nothing to apply. Add `command:`.")
    if task.requirements and not (workdir / task.requirements).is_file():
        raise InvalidInputError(
            f"{place} has the requirements {task.requirements}, which is not in {workdir}."
        )
    for_shell = len(task.command) == 3 and task.command[:2] == ("/bin/sh", "-c")
    return JobSpec(
        display_name=one_line(task.name)[:MAX_NAME_CHARACTERS],
        shell_command=task.command[2] if for_shell else "",
        argv=() if for_shell else task.command,
        gpus=task.gpus,
        requirements=task.requirements,
        env=task.env,
        retries=task.retries,
    )


def rented_part(order: Order, plan: Plan) -> tuple[Order, Plan]:
    """Without the tasks on own machines, which are left to the cluster's scheduler."""
    rented = {lease.id for lease in plan.rented}
    runs = tuple(run for run in plan.runs if run.lease in rented)
    names = {run.task for run in runs}
    tasks = tuple(task for task in order.tasks if task.name in names)
    for task in tasks:
        for name in set(task.after) - names:
            raise InvalidInputError(
                f'A VM would wait for "{name}" on an own machine, to run "{task.name}", and --apply cannot '
                "time that. Nothing was leased. Add --no-own."
            )
    makespan = max((run.end for run in runs), default=0)
    return replace(order, tasks=tasks, own=()), replace(
        plan, leases=tuple(plan.rented), runs=runs, makespan=makespan
    )


def creation(
    order: Order, options: Options, plan: Plan, specs: Mapping[str, JobSpec], job_ids: Mapping[str, str]
) -> CreateAppliedPlanRequest:
    return CreateAppliedPlanRequest(
        order=request_message(order, options),
        plan=plan_message(replace(plan, cost=plan.cost - plan.transfer_cost, transfer_cost=0)),
        limit_usd=limit_of(order, plan),
        job_specs=specs,
        job_ids={task.name: job_ids[task.name] for task in order.tasks if task.name in job_ids},
    )
