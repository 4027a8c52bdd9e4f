"""An applied plan while the loop changes its copy of it."""

from collections.abc import Collection, Iterable

from elastrain.v1.job_pb2 import Job
from elastrain.v1.lease_service_pb2 import AppliedPlan, AppliedTask, Lease
from elastrain_planner.messages import order_of

_ENDED = (Job.STATE_SUCCEEDED, Job.STATE_FAILED, Job.STATE_CANCELLED)
IN_USE = (Lease.STATE_LAUNCHING, Lease.STATE_RUNNING)
PAID_FOR = (*IN_USE, Lease.STATE_RELEASING)


class WorkingPlan:
    def __init__(self, plan: AppliedPlan, now: int) -> None:
        self.plan = AppliedPlan()
        self.plan.CopyFrom(plan)
        self.now = now
        self.terms = order_of(plan.terms)
        self.remarks: list[str] = []

    @property
    def deadline(self) -> int | None:
        return None if self.terms.deadline is None else self.plan.create_time.seconds + self.terms.deadline

    @property
    def failed_rounds(self) -> int:
        """How often launches have failed since the last that worked. Those begun together count once."""
        leases = self.plan.leases
        worked = max((lease.launch_time.seconds for lease in leases if lease.HasField("online")), default=0)
        failed = {lease.launch_time.seconds for lease in leases if lease.launch_failed}
        return sum(time > worked for time in failed)

    def leases(self, *states: "Lease.State.ValueType") -> list[Lease]:
        return [lease for lease in self.plan.leases if lease.state in states]

    def open_tasks(self) -> list[AppliedTask]:
        """Those still to be done, each after those that it follows or that precede it on its GPUs."""
        tasks = [task for task in self.plan.tasks if task.job_state not in _ENDED and not task.left_reason]
        return sorted(tasks, key=lambda task: task.planned_start_time.seconds)

    def unplanned_tasks(self) -> list[AppliedTask]:
        return [task for task in self.open_tasks() if not task.lease]

    def with_followers(self, tasks: Iterable[AppliedTask]) -> list[AppliedTask]:
        followers: dict[str, list[AppliedTask]] = {}
        for task in self.open_tasks():
            for name in task.task.after:
                followers.setdefault(name, []).append(task)
        found = list(tasks)
        names = {task.task.name for task in found}
        for task in found:
            new = {each.task.name: each for each in followers.get(task.task.name, ())}
            found += [each for name, each in new.items() if name not in names]
            names.update(new)
        return found

    def give_up(self, tasks: Collection[AppliedTask], reason: str) -> None:
        """And those that follow them."""
        for task in self.with_followers(tasks):
            task.left_reason = reason
        self.note(reason)

    def forget(self, leases: Iterable[Lease]) -> None:
        """Leases that were never launched."""
        ids = {lease.id for lease in leases}
        for index in reversed(range(len(self.plan.leases))):
            if self.plan.leases[index].id in ids:
                del self.plan.leases[index]
        for task in self.plan.tasks:
            if task.lease in ids:
                task.lease, task.has_turn = "", False

    def note(self, reason: str) -> None:
        """A turn of events, which the plan shows until the next."""
        self.plan.reason = reason
        self.remarks.append(reason)


def planned_seconds(task: AppliedTask) -> int:
    return task.planned_end_time.seconds - task.planned_start_time.seconds


def stop_time(lease: Lease) -> int:
    """When the loop releases it: ahead of its timer, as releasing takes a while, but not before its end."""
    spare = lease.shutdown_time.seconds - lease.launch_time.seconds - lease.planned_duration.seconds
    return lease.shutdown_time.seconds - min(max(spare, 0) // 10, 120)
