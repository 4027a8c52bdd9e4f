"""One round of the launch loop, as a pure function: what becomes of a plan, given what is known now."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from elastrain.base.units import count_of, format_duration
from elastrain.v1.job_pb2 import Job
from elastrain.v1.lease_service_pb2 import AppliedPlan, Lease
from elastrain_planner.applying import delays, spending
from elastrain_planner.applying.working_plan import IN_USE, PAID_FOR, WorkingPlan, stop_time
from elastrain_planner.messages import vm_type_of
from elastrain_planner.model import Quota
from elastrain_planner.wording import money

STUCK_SECONDS = 300
LATE_LAUNCH_SECONDS = 60


@dataclass(frozen=True)
class Sightings:
    """What the provider's commands have told."""

    listed: Collection[str] | None = None
    """None while the list command fails. Then nothing is launched."""
    listed_at: float = 0
    """When that list was asked for."""
    launch_errors: Mapping[str, str] = field(default_factory=dict)
    gone: Collection[str] = ()
    """Missing from a list that was asked for after their release command had ended."""


def steer(plan: AppliedPlan, seen: Sightings, now: int, launch_timeout: int) -> WorkingPlan:
    """Once it is stored, each lease that it made LAUNCHING is launched, and each RELEASING released."""
    working = WorkingPlan(plan, now)
    troubles = [
        trouble
        for lease in working.leases(*PAID_FOR)
        if (trouble := _follow(working, lease, seen, launch_timeout))
    ]
    _give_up_on_tasks_that_cannot_run(working)
    if cause := next(iter(troubles), None) or delays.find_delay(working):
        delays.unplan(working, cause)
    _release_idle_leases(working)
    if seen.listed is not None and not working.unplanned_tasks():
        _launch_due_leases(working)
    _give_turns(working)
    _end_if_done(working)
    return working


def _follow(working: WorkingPlan, lease: Lease, seen: Sightings, launch_timeout: int) -> str:
    """Brings the lease up to date. Returns what went wrong, if that leaves tasks without their VM."""
    is_listed = lease.id in (seen.listed or ())
    lease.existed |= is_listed or lease.HasField("online")
    lease.overstayed |= is_listed and seen.listed_at > lease.shutdown_time.seconds
    if lease.state == Lease.STATE_RELEASING:
        if lease.id in seen.gone:
            lease.state, lease.end_time.seconds = Lease.STATE_RELEASED, working.now
            lease.cost_usd *= lease.existed
            cost = f"{money(lease.cost_usd)}, against {money(lease.planned_cost_usd)} planned"
            working.remarks.append(f"{lease.id} is gone. It cost {cost}.")
        return ""
    if lease.state == Lease.STATE_LAUNCHING and lease.HasField("online"):
        lease.state = Lease.STATE_RUNNING
        working.remarks.append(f"{lease.id} has joined.")

    age = working.now - lease.launch_time.seconds
    is_over = working.now >= stop_time(lease)
    if lease.state == Lease.STATE_LAUNCHING and lease.id in seen.launch_errors:
        trouble = f"could not be launched: {seen.launch_errors[lease.id]}"
    elif lease.state == Lease.STATE_LAUNCHING and (age >= launch_timeout or is_over):
        trouble = f"did not join within {format_duration(age)}."
    elif is_over:
        trouble = f"has used up its share of the {money(working.plan.limit_usd)} that the plan may cost."
    elif lease.state == Lease.STATE_RUNNING and not lease.online:
        trouble = "was lost."
    else:
        return ""
    if not any(task.lease == lease.id for task in working.open_tasks()):
        return ""  # it is released as idle, at the latest once its last job's workers are gone
    lease.launch_failed = lease.state == Lease.STATE_LAUNCHING
    lease.state, lease.reason = Lease.STATE_RELEASING, f"It {trouble}"
    working.remarks.append(f"{lease.id} {trouble}")
    return f"{lease.id} {trouble}"


def _give_up_on_tasks_that_cannot_run(working: WorkingPlan) -> None:
    """A VM would be paid for while they wait."""
    online = {lease.id for lease in working.leases(Lease.STATE_RUNNING)}
    unfinished = {task.task.name for task in working.plan.tasks if task.job_state != Job.STATE_SUCCEEDED}
    for task in working.open_tasks():
        is_ready = task.has_turn and task.lease in online and unfinished.isdisjoint(task.task.after)
        if task.left_reason:
            continue
        if task.job_state == Job.STATE_PAUSED and task.from_queue:
            working.give_up([task], f"Job {task.job_id} was paused.")
        elif not is_ready or task.HasField("hold_time"):
            task.ClearField("ready_time")
        elif not task.HasField("ready_time"):
            task.ready_time.seconds = working.now
        elif working.now - task.ready_time.seconds >= STUCK_SECONDS:
            wait = format_duration(STUCK_SECONDS)
            working.give_up(
                [task], f"Job {task.job_id} did not start on {task.lease} within {wait} of its turn."
            )


def _release_idle_leases(working: WorkingPlan) -> None:
    needed = {task.lease for task in working.open_tasks()}
    stopping = {task.lease for task in working.plan.tasks if task.HasField("hold_time")}
    working.forget(lease for lease in working.leases(Lease.STATE_PLANNED) if lease.id not in needed)
    for lease in working.leases(*IN_USE):
        if lease.id not in needed and (lease.id not in stopping or working.now >= stop_time(lease)):
            lease.state, lease.reason = Lease.STATE_RELEASING, "It had no task left."


def _launch_due_leases(working: WorkingPlan) -> None:
    """In the plan's order, so that none is paid for while it waits for one that is held back."""
    planned = sorted(working.leases(Lease.STATE_PLANNED), key=lambda lease: lease.planned_launch_time.seconds)
    paid_for = working.leases(*PAID_FOR)
    if planned and not paid_for and not working.failed_rounds:
        _bring_forward(working, planned[0].planned_launch_time.seconds - working.now)
    billing = working.terms.billing
    free = working.plan.limit_usd - spending.most_owed(working.plan.leases, billing)
    granted = spending.spare_granted(planned, free, billing)
    used = sum((_quota_use(working, lease) for lease in paid_for), Counter[Quota]())
    held_up = delays.held_up_tasks(working)
    with_work = {task.lease for task in working.open_tasks() if task.task.name not in held_up}
    for lease in (lease for lease in planned if lease.id in with_work):
        late = working.now - lease.planned_launch_time.seconds
        used += _quota_use(working, lease)
        if late < 0 or any(amount > quota.limit for quota, amount in used.items()):
            return
        life = spending.life_of(lease, free, granted, billing)
        is_cut_short = life < lease.planned_duration.seconds
        if is_cut_short and paid_for:
            return  # the others may hand money back
        if is_cut_short and life < _seconds_to_first_result(working, lease):
            cost, limit = working.plan.cost_usd, working.plan.limit_usd
            spent = f"{money(cost)} of the {money(limit)} that the plan may cost"
            working.give_up(working.open_tasks(), f"It stopped at {spent}: the rest buys no further task.")
            return working.forget(planned)
        if late > LATE_LAUNCH_SECONDS:
            return delays.unplan(working, f"{lease.id} would be launched {format_duration(late)} late.")
        lease.state = Lease.STATE_LAUNCHING
        lease.launch_time.seconds, lease.shutdown_time.seconds = working.now, working.now + life
        free -= spending.most_owed([lease], billing)
        paid_for.append(lease)
        what = f"{lease.id} ({lease.vm_type.instance_type})"
        working.remarks.append(f"Launching {what}, which shuts down after {format_duration(life)}.")


def _bring_forward(working: WorkingPlan, seconds: int) -> None:
    """Everything before has ended early, so there is nothing to wait for."""
    if seconds > 0:
        for lease in working.leases(Lease.STATE_PLANNED):
            lease.planned_launch_time.seconds -= seconds
        for task in working.open_tasks():
            task.planned_start_time.seconds -= seconds
            task.planned_end_time.seconds -= seconds


def _quota_use(working: WorkingPlan, lease: Lease) -> Counter[Quota]:
    vm = vm_type_of(lease.vm_type)
    return Counter({q: vm.gpus if q.counts_gpus else 1 for q in working.terms.quotas if q.matches(vm)})


def _seconds_to_first_result(working: WorkingPlan, lease: Lease) -> int:
    ends = (task.planned_end_time.seconds for task in working.open_tasks() if task.lease == lease.id)
    return min(ends) - lease.planned_launch_time.seconds


def _give_turns(working: WorkingPlan) -> None:
    in_use = {lease.id for lease in working.leases(*IN_USE)}
    taken: set[tuple[str, int]] = set()
    for task in working.open_tasks():
        gpus = {(task.lease, index) for index in task.gpu_indexes}
        task.has_turn |= task.lease in in_use and taken.isdisjoint(gpus)
        taken |= gpus


def _end_if_done(working: WorkingPlan) -> None:
    plan = working.plan
    if working.open_tasks() or working.leases(*PAID_FOR):
        return
    plan.end_time.seconds = working.now
    missing = [task for task in plan.tasks if task.job_state != Job.STATE_SUCCEEDED]
    if plan.cancelled:
        plan.state = AppliedPlan.STATE_CANCELLED
    elif missing:
        cause = next((task.left_reason for task in missing if task.left_reason), "")
        hint = cause or f"See `elastrain status {missing[0].job_id}`."
        plan.state = AppliedPlan.STATE_FAILED
        plan.reason = f"{len(missing)} of {count_of(len(plan.tasks), 'task')} did not succeed. {hint}"
    else:
        plan.state, plan.reason = AppliedPlan.STATE_SUCCEEDED, "All of its tasks succeeded."
    cost = sum(lease.cost_usd for lease in plan.leases)
    working.remarks.append(
        f"{plan.reason} It cost {money(cost)}, against {money(plan.planned_cost_usd)} planned."
    )
