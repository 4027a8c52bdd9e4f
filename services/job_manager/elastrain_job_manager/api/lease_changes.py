"""Stores and changes applied plans, and makes their jobs and nodes follow in the same transaction."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from elastrain.base.errors import ConflictError, InvalidInputError, PermissionDeniedError
from elastrain.base.rpc.wire import StaleEtagError
from elastrain.base.units import count_of
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.lease_service_pb2 import AppliedPlan, AppliedTask, CreateAppliedPlanRequest, Lease
from elastrain_job_manager.api import names
from elastrain_job_manager.api.lease_queue import is_waiting, may_leave
from elastrain_job_manager.domain import lifecycle
from elastrain_job_manager.domain.records import ENDED, JobRecord
from elastrain_job_manager.loops.upkeep import lose_workers
from elastrain_job_manager.store import leases as store
from elastrain_job_manager.store.topics import IDENTITIES_TOPIC
from elastrain_job_manager.store.transaction import Transaction

MAX_TASKS = 5000


def check(request: CreateAppliedPlanRequest) -> None:
    """That its parts fit together. Whether the plan is a good one is the planner's business."""
    order, plan = request.order, request.plan
    tasks = Counter(task.name for task in order.tasks)
    if not 0 < len(order.tasks) <= MAX_TASKS or len(tasks) < len(order.tasks):
        raise InvalidInputError(f"order: give 1 to {MAX_TASKS} tasks, each with its own name.")
    if tasks != Counter(run.name for run in plan.tasks):
        raise InvalidInputError("plan: it must run each of the order's tasks once.")
    if tasks != Counter([*request.job_specs, *request.job_ids]):
        raise InvalidInputError("Each task needs either one of job_specs or one of job_ids.")
    if Counter(lease.id for lease in plan.leases) != Counter({run.lease for run in plan.tasks}):
        raise InvalidInputError("plan: its leases must be those that its tasks name.")
    if not all(lease.vm_type.usd_per_hour > 0 and lease.vm_type.gpus > 0 for lease in plan.leases):
        raise InvalidInputError("plan: each lease needs a VM type with GPUs and a price.")
    starts = {run.name: run.start.seconds for run in plan.tasks}
    for task in order.tasks:
        if not all(starts.get(name, starts[task.name]) < starts[task.name] for name in task.after):
            raise InvalidInputError(f'plan: task "{task.name[:80]}" does not start after those it follows.')
    most = order.budget_usd if order.HasField("budget_usd") else 1e15
    if not plan.cost_usd - 1e-9 <= request.limit_usd <= most:
        raise InvalidInputError("limit_usd must be at least the plan's cost, and at most the budget.")


def create(
    tx: Transaction,
    request: CreateAppliedPlanRequest,
    specs: Mapping[str, JobSpec],
    plan: AppliedPlan,
    add_job: Callable[[JobSpec], JobRecord],
) -> AppliedPlan:
    """`plan` comes with its user, its provider and the cluster's part of its prefix."""
    now = int(tx.now)
    plan.id = str(store.new_plan_id(tx, plan.user, request.request_id, request.order.vm_types))
    plan.name, plan.lease_prefix = f"appliedPlans/{plan.id}", f"{plan.lease_prefix}{plan.id}-"
    plan.state, plan.reason = AppliedPlan.STATE_RUNNING, "It runs as planned."
    plan.terms.CopyFrom(request.order)
    del plan.terms.tasks[:], plan.terms.vm_types[:]
    plan.limit_usd, plan.planned_cost_usd = request.limit_usd, request.plan.cost_usd
    plan.create_time.seconds, plan.planned_end_time.seconds = now, now + request.plan.makespan.seconds

    lease_ids = {}
    for planned in request.plan.leases:
        plan.leases_made += 1
        lease = plan.leases.add(
            id=f"{plan.lease_prefix}{plan.leases_made}",
            state=Lease.STATE_PLANNED,
            vm_type=planned.vm_type,
            planned_cost_usd=planned.cost_usd,
        )
        lease.planned_launch_time.seconds = now + planned.start.seconds
        lease.planned_duration.seconds = planned.end.seconds - planned.start.seconds
        lease_ids[planned.id] = lease.id

    asked = {task.name: task for task in request.order.tasks}
    job_ids: dict[str, str] = {}
    for run in sorted(request.plan.tasks, key=lambda run: run.start.seconds):
        if run.name in specs:
            specs[run.name].after[:] = [job_ids[name] for name in asked[run.name].after]
            job = add_job(specs[run.name])
        elif not is_waiting(job := tx.job(names.job_id(request.job_ids[run.name]))):
            raise ConflictError(f"Job {job.id} no longer waits, so nothing is leased. Plan again.")
        elif not may_leave(job, plan.user):
            raise PermissionDeniedError(
                f"Job {job.id} stays on this cluster: {job.user} did not submit it with --allow-cloud."
            )
        job_ids[run.name] = str(job.id)
        task = plan.tasks.add(
            task=asked[run.name],
            job_id=str(job.id),
            from_queue=run.name not in specs,
            lease=lease_ids[run.lease],
            gpu_indexes=run.gpu_indexes,
        )
        task.task.ClearField("command")
        task.planned_start_time.seconds = now + run.start.seconds
        task.planned_end_time.seconds = now + run.end.seconds
        _make_follow(tx, job, task)
    _announce(
        tx,
        plan,
        f"{plan.user} applied it: {count_of(len(plan.tasks), 'task')} on {count_of(len(plan.leases), 'VM')}, "
        f"for ${plan.planned_cost_usd:,.2f} and at most ${plan.limit_usd:,.2f}.",
    )
    return store.save_plan(tx, plan)


def cancel(tx: Transaction, plan: AppliedPlan, by: str) -> AppliedPlan:
    if plan.cancelled:
        return plan
    if plan.state != AppliedPlan.STATE_RUNNING:
        raise ConflictError(f"Plan {plan.id} cannot be cancelled: it has already ended.")
    plan.cancelled, plan.reason = True, f"Cancelled by {by}."
    for task in plan.tasks:
        if not task.left_reason and (job := tx.job(int(task.job_id))).state not in ENDED:
            task.left_reason = f"{by} cancelled plan {plan.id}."
            _make_follow(tx, job, task)
    for index in reversed(range(len(plan.leases))):
        if plan.leases[index].state == Lease.STATE_PLANNED:
            del plan.leases[index]
    if all(lease.state == Lease.STATE_RELEASED for lease in plan.leases):
        plan.state, plan.end_time.seconds = AppliedPlan.STATE_CANCELLED, int(tx.now)
    _announce(tx, plan, plan.reason)
    return store.save_plan(tx, plan)


def update(tx: Transaction, old: AppliedPlan, new: AppliedPlan, remarks: list[str]) -> AppliedPlan:
    if new.etag != old.etag:
        raise StaleEtagError(f"Plan {old.id} has changed since it had etag {new.etag}.")
    _check_update(old, new)
    states = {lease.id: lease.state for lease in old.leases}
    for lease in new.leases:
        before = states.get(lease.id, Lease.STATE_PLANNED)
        if before == Lease.STATE_PLANNED < lease.state:
            store.record_launch(tx, new, lease)
        if before < lease.state and lease.state >= Lease.STATE_RELEASING:
            _retire_node(tx, lease)
    for earlier, task in zip(old.tasks, new.tasks, strict=True):
        if _pin(task) != _pin(earlier):
            if earlier.HasField("hold_time") and not task.HasField("hold_time"):
                raise StaleEtagError(f"Job {task.job_id} has started meanwhile.")
            _make_follow(tx, tx.job(int(task.job_id)), task)
    for remark in remarks:
        _announce(tx, new, remark)
    return store.save_plan(tx, new)


def _check_update(old: AppliedPlan, new: AppliedPlan) -> None:
    states = {lease.id: lease.state for lease in new.leases}
    if (
        old.state != AppliedPlan.STATE_RUNNING
        or (new.id, new.limit_usd, new.cancelled) != (old.id, old.limit_usd, old.cancelled)
        or [task.job_id for task in new.tasks] != [task.job_id for task in old.tasks]
        or any(states.get(lease.id, Lease.STATE_PLANNED) < lease.state for lease in old.leases)
        or (new.state != old.state and set(states.values()) - {Lease.STATE_RELEASED})
    ):
        raise InvalidInputError(
            "An update cannot change a plan's limit or jobs, take a lease back, or end a plan that has VMs."
        )


def _pin(task: AppliedTask) -> str:
    """A text with a space is no node's name, so it holds the job back."""
    if task.left_reason:
        return ""
    return task.lease if task.lease and task.has_turn else f"{task.lease or 'a new one'} (later)"


def _make_follow(tx: Transaction, job: JobRecord, task: AppliedTask) -> None:
    if job.state in ENDED or job.next_state in ENDED:
        return
    with tx.changing(job):
        job.pinned_node = _pin(task)
        if not job.resumable and not job.workers:
            job.device_type = ""  # it starts from the top, so any type will do
        if not task.left_reason:
            if task.has_turn:
                job.announce(Event.TYPE_JOB_CHANGED, f"It is its turn on {task.lease}.")
        elif not task.from_queue:
            lifecycle.cancel(job, f"the planner: {task.left_reason.removesuffix('.')}", tx.now)
        else:
            reason = f"It goes back to the cluster's queue: {task.left_reason}"
            job.announce(Event.TYPE_JOB_CHANGED, reason)
            if job.workers and job.next_state is None:
                lifecycle.stop_workers(job, [worker.id for worker in job.workers], reason, tx.now)


def _retire_node(tx: Transaction, lease: Lease) -> None:
    tx.topics.add(IDENTITIES_TOPIC)  # its tokens end here, even if it never joined
    if node := tx.node(lease.id):
        tx.save_node(replace(node, draining=True, online=node.online and lease.state != Lease.STATE_RELEASED))
        lose_workers(tx, lease.id)


def _announce(tx: Transaction, plan: AppliedPlan, remark: str) -> None:
    tx.add_event(Event.TYPE_LEASE_CHANGED, f"Plan {plan.id}: {remark[:1000]}")
