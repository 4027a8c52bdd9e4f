"""When a plan no longer holds: which tasks stay on the VMs that are paid for, and which need a new plan."""

import math
from collections import defaultdict

from elastrain.base.units import format_duration
from elastrain.v1.lease_service_pb2 import AppliedTask, Lease
from elastrain_planner.applying import spending
from elastrain_planner.applying.working_plan import IN_USE, WorkingPlan, planned_seconds, stop_time
from elastrain_planner.model import MAX_SECONDS

_LEAST_DELAY_SECONDS = 10
_LEAST_DELAY_SHARE = 0.1  # of the task's runtime
_STILL_TO_GO = 0.5  # what is overdue is taken to need this much again of the time that it has had


def find_delay(working: WorkingPlan) -> str:
    """A sentence on a task that is well behind its plan, or ""."""
    if working.unplanned_tasks() or working.now < working.plan.revise_time.seconds + _LEAST_DELAY_SECONDS:
        return ""
    in_use = {lease.id for lease in working.leases(*IN_USE)}
    for task in working.open_tasks():
        runs = task.HasField("hold_time")
        delay = working.now - (task.planned_end_time if runs else task.planned_start_time).seconds
        if task.lease in in_use and delay > max(
            _LEAST_DELAY_SECONDS, _LEAST_DELAY_SHARE * planned_seconds(task)
        ):
            state = "runs past its planned end" if runs else "has not started as planned"
            return f'Task "{task.task.name}" {state}, by {format_duration(delay)}.'
    return ""


def held_up_tasks(working: WorkingPlan) -> set[str]:
    """Those that follow a task which has run for longer than its runtime, and may for any time more."""
    leases = {lease.id: lease for lease in working.plan.leases}
    overdue = [
        task
        for task in working.open_tasks()
        if task.HasField("hold_time")
        and working.now - task.hold_time.seconds
        > task.task.runtimes[_gpu_type(task, leases[task.lease])].seconds
    ]
    return {task.task.name for task in working.with_followers(overdue)} if overdue else set()


def unplan(working: WorkingPlan, cause: str) -> None:
    """Gives new times to the tasks that stay, and takes the others off their leases."""
    leases = {lease.id: lease for lease in working.plan.leases}
    # A task that runs may have overtaken others, but it has nothing left to wait for.
    tasks = sorted(working.open_tasks(), key=lambda task: not task.HasField("hold_time"))
    moved = {task.task.name for task in tasks if not task.lease}
    forecast = _Forecast(working)
    for task in tasks:
        lease = leases.get(task.lease)
        can_stay = lease and lease.state in IN_USE and moved.isdisjoint(task.task.after)
        if not (lease and can_stay and forecast.keep(task, lease)):
            moved.add(task.task.name)

    for task in tasks:
        if task.task.name in moved:
            if lease := leases.get(task.lease):
                _learn_from_run(task, lease, working.now)
            task.lease, task.has_turn = "", False
            task.ClearField("ready_time")
    working.plan.revise_time.seconds = working.now
    working.forget(working.leases(Lease.STATE_PLANNED))
    working.plan.reason = cause
    if cause not in working.remarks:
        working.remarks.append(cause)


class _Forecast:
    """When the tasks that stay on their VMs will run, as things stand."""

    def __init__(self, working: WorkingPlan) -> None:
        self._working = working
        self._chain_ends = _chain_ends(working)
        self._free_usd = working.plan.limit_usd - spending.most_owed(
            working.plan.leases, working.terms.billing
        )
        self._ends: dict[str, int] = {}
        self._gpus_free_at: dict[str, dict[int, int]] = defaultdict(dict)

    def keep(self, task: AppliedTask, lease: Lease) -> bool:
        """Gives the task its new times, unless it had better move."""
        now, free_at = self._working.now, self._gpus_free_at[lease.id]
        if task.HasField("hold_time"):
            start = task.hold_time.seconds
            end = start + planned_seconds(task)
            end = end if end > now else _guess_end(start, now)
        else:
            earliest = _earliest_start(self._working, task, lease)
            start = max(
                earliest,
                *(self._ends.get(name, 0) for name in task.task.after),
                *(free_at.get(index, 0) for index in task.gpu_indexes),
            )
            end = start + planned_seconds(task)
            idle_seconds = start - max([earliest, *free_at.values()])
            if end > stop_time(lease) or self._gains_by_moving(task, lease, start, idle_seconds):
                return False
        task.planned_start_time.seconds, task.planned_end_time.seconds = start, end
        self._ends[task.task.name] = end
        free_at |= dict.fromkeys(task.gpu_indexes, end)
        return True

    def _gains_by_moving(self, task: AppliedTask, lease: Lease, start: int, idle_seconds: int) -> bool:
        working, terms = self._working, self._working.terms
        delay = start - task.planned_start_time.seconds
        if delay <= 0:
            return False
        if idle_seconds > max(2 * terms.boot_time, terms.billing.minimum_seconds):
            return True
        misses_deadline = working.now < (working.deadline or 0) < self._chain_ends[task.task.name] + delay
        new_vm_is_sooner = not task.has_turn and start > working.now + terms.boot_time
        usd_per_hour = lease.vm_type.usd_per_hour * len(task.gpu_indexes) / lease.vm_type.gpus
        cost = spending.cost_of(terms.boot_time + planned_seconds(task), usd_per_hour, terms.billing)
        if not (misses_deadline and new_vm_is_sooner and cost <= self._free_usd + spending.ROUNDING):
            return False
        self._free_usd -= cost
        return True


def _gpu_type(task: AppliedTask, lease: Lease) -> str:
    """As the task spells it."""
    return next(name for name in task.task.runtimes if name.casefold() == lease.vm_type.gpu_type.casefold())


def _guess_end(since: int, now: int) -> int:
    return now + math.ceil(_STILL_TO_GO * (now - since))


def _earliest_start(working: WorkingPlan, task: AppliedTask, lease: Lease) -> int:
    if lease.state == Lease.STATE_LAUNCHING:
        booted = lease.launch_time.seconds + working.terms.boot_time
        return booted if booted > working.now else _guess_end(lease.launch_time.seconds, working.now)
    return _guess_end(task.ready_time.seconds or working.now, working.now)


def _chain_ends(working: WorkingPlan) -> dict[str, int]:
    """For each task, the planned end of the last that follows it, or its own."""
    ends: dict[str, int] = {}
    for task in reversed(working.open_tasks()):
        end = ends[task.task.name] = max(ends.get(task.task.name, 0), task.planned_end_time.seconds)
        ends |= {name: max(ends.get(name, 0), end) for name in task.task.after}
    return ends


def _learn_from_run(task: AppliedTask, lease: Lease, now: int) -> None:
    """From a task's time on the lease that it now leaves."""
    if not (task.has_turn and lease.HasField("online")):
        return
    runtimes = task.task.runtimes
    own = _gpu_type(task, lease)
    if task.bound_to_gpu_type:
        for name in set(runtimes) - {own}:
            del runtimes[name]
    elif task.HasField("hold_time") and now - task.hold_time.seconds > runtimes[own].seconds:
        factor = (_guess_end(task.hold_time.seconds, now) - task.hold_time.seconds) / runtimes[own].seconds
        for runtime in runtimes.values():
            runtime.seconds = min(math.ceil(runtime.seconds * factor), MAX_SECONDS)
