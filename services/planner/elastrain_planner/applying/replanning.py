"""A new plan for the tasks that have no lease, around the VMs that are paid for."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import count_of, format_duration
from elastrain.v1 import planner_pb2
from elastrain.v1.lease_service_pb2 import Lease
from elastrain_planner.applying import spending
from elastrain_planner.applying.working_plan import IN_USE, WorkingPlan
from elastrain_planner.messages import options_of, task_of, vm_type_of
from elastrain_planner.model import MAX_SECONDS, Algorithm, Options, Plan, Task, VmType
from elastrain_planner.wording import money

MAX_FAILED_ROUNDS = 8
SEARCH_SECONDS = 5
_PAUSE_SECONDS = 15  # more for each further round of failed launches
_SHARE_OF_MONEY = 0.8  # the rest is for the next overrun

# The search knows no start times. So what a task must wait for is told as a task on a VM that costs nothing.
_WAIT = "\0wait"
_WAITING_ROOM = VmType(_WAIT, _WAIT, 1, 1e-6)


def search(working: WorkingPlan) -> Plan:
    """Blocks for seconds. The plan's terms hold the VM types. Raises ElastrainError if there is no plan."""
    from elastrain_planner.planning import make_plan  # it loads Numba, which an idle planner can do without

    tasks = _tasks_with_waits(working)
    deadline = None if working.deadline is None else max(working.deadline - working.now - SEARCH_SECONDS, 1)
    has_aim = deadline is not None or working.terms.budget is not None
    budget = max(_SHARE_OF_MONEY * _money_left(working), 0.001) if has_aim else None
    algorithm = Algorithm.PER_TASK if len(tasks) == 1 else options_of(working.plan.terms).algorithm

    def plan_on(vm_types: Sequence[VmType]) -> Plan:
        quotas = tuple(quota for quota in working.terms.quotas if any(map(quota.matches, vm_types)))
        order = replace(working.terms, tasks=tasks, vm_types=(*vm_types, _WAITING_ROOM), quotas=quotas)
        order = replace(order, deadline=deadline, budget=budget, regions=(), margin=0)  # now it is spent
        return make_plan(order, Options(algorithm, SEARCH_SECONDS)).plan

    # A VM type whose launch has failed is tried again only if a task has no other.
    failures = Counter(vm_type_of(lease.vm_type) for lease in working.plan.leases if lease.launch_failed)
    for most in sorted({0, *failures.values()})[:-1]:
        try:
            return plan_on([vm for vm in working.terms.vm_types if failures[vm] <= most])
        except InvalidInputError:
            continue
    return plan_on(working.terms.vm_types)


def _money_left(working: WorkingPlan) -> float:
    """If the tasks that stay end as now expected."""
    by_end = sorted(working.open_tasks(), key=lambda task: task.planned_end_time.seconds)
    ends = {task.lease: task.planned_end_time.seconds for task in by_end}
    left = working.plan.limit_usd
    for lease in working.plan.leases:
        seconds = ends.get(lease.id, 0) - lease.launch_time.seconds
        expected = spending.cost_of(seconds, lease.vm_type.usd_per_hour, working.terms.billing)
        left -= max(lease.cost_usd, expected if lease.state in IN_USE else 0)
    return left


def _tasks_with_waits(working: WorkingPlan) -> tuple[Task, ...]:
    booted = working.now + working.terms.boot_time
    staying = {task.task.name: task.planned_end_time.seconds for task in working.open_tasks() if task.lease}
    tasks = {task.task.name: task_of(task.task) for task in working.unplanned_tasks()}
    ready = {name: max([booted, *(staying.get(other, 0) for other in t.after)]) for name, t in tasks.items()}
    # In a chain, so that they take up one VM of a quota, as the VM that they stand for does.
    waits = [
        Task(
            f"{_WAIT}{end}",
            {_WAIT: min(end - start, MAX_SECONDS)},
            after=(f"{_WAIT}{start}",) if start > booted else (),
            output_gb=0,
        )
        for start, end in itertools.pairwise(sorted({booted, *ready.values()}))
    ]
    for name, task in tasks.items():
        wait = [f"{_WAIT}{ready[name]}"] if ready[name] > booted else []
        tasks[name] = replace(task, after=(*(other for other in task.after if other in tasks), *wait))
    return (*waits, *tasks.values())


def adopt(working: WorkingPlan, new: Plan) -> None:
    """`new` was searched for the tasks that are unplanned in the working plan. Its times count from now."""
    plan, tasks = working.plan, {task.task.name: task for task in working.unplanned_tasks()}
    if working.failed_rounds >= MAX_FAILED_ROUNDS:
        return working.give_up(
            list(tasks.values()), f"{working.failed_rounds} launches in a row failed. {plan.reason}"
        )
    begin = working.now + _PAUSE_SECONDS * max(working.failed_rounds - 2, 0)

    leases = [lease for lease in new.leases if lease.vm_type != _WAITING_ROOM]
    ids = {}
    for planned in leases:
        plan.leases_made += 1
        lease = plan.leases.add(
            id=f"{plan.lease_prefix}{plan.leases_made}",
            state=Lease.STATE_PLANNED,
            vm_type=planner_pb2.VmType(**vars(planned.vm_type)),
            planned_cost_usd=planned.cost,
        )
        lease.planned_launch_time.seconds = begin + planned.start
        lease.planned_duration.seconds = planned.end - planned.start
        ids[planned.id] = lease.id
    for run in new.runs:
        if task := tasks.get(run.task):
            task.lease, task.gpu_indexes[:] = ids[run.lease], run.gpu_indexes
            task.planned_start_time.seconds, task.planned_end_time.seconds = (
                begin + run.start,
                begin + run.end,
            )

    plan.revisions += 1
    plan.revise_time.seconds = working.now
    end = max(task.planned_end_time.seconds for task in working.open_tasks())
    excess = end - (working.deadline or end)
    late = f", {format_duration(excess)} past the deadline" if excess > 0 else ""
    news = (
        f"A new plan runs {count_of(len(tasks), 'task')} on {count_of(len(leases), 'new VM')} for "
        f"{money(sum(lease.cost for lease in leases))}, "
        f"and ends in {format_duration(end - working.now)}{late}."
    )
    plan.reason = f"{plan.reason} {news}"
    working.remarks.append(news)
