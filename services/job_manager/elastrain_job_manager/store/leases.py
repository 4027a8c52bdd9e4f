"""Leased VMs: their tables and queries."""

import math
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from elastrain.base.errors import NotFoundError
from elastrain.v1.job_pb2 import Job
from elastrain.v1.lease_service_pb2 import AppliedPlan, Lease
from elastrain.v1.planner_pb2 import BILLING_HOURLY, PlanLeasesRequest, VmType
from elastrain_job_manager.store.schema import jobs, metadata, nodes, workers
from elastrain_job_manager.store.transaction import Transaction

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")

applied_plans = sa.Table(
    "applied_plans",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
    sa.Column("request_id", sa.Text),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("running", sa.Boolean, nullable=False, index=True),
    sa.Column("content", sa.LargeBinary, nullable=False),  # an AppliedPlan message
    sa.Column("offers", sa.LargeBinary, nullable=False),  # a PlanLeasesRequest with only its VM types
    sa.UniqueConstraint("user", "request_id", name="uq_applied_plans_request"),
    sqlite_autoincrement=True,
)

# Every name under which a VM may have been launched. Its key keeps a name from being launched twice.
leased_nodes = sa.Table(
    "leased_nodes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("plan_id", _ID, sa.ForeignKey("applied_plans.id"), nullable=False, index=True),
)

_PLANS = sa.select(applied_plans.c.id, applied_plans.c.version, applied_plans.c.content)


def is_leased(tx: Transaction, node: str) -> bool:
    """Asked when a node registers."""
    return tx.run(sa.select(leased_nodes).filter_by(name=node)).first() is not None


def has_vm(tx: Transaction, name: str) -> bool:
    """From the lease's launch until it is given back. Its tokens are valid for as long."""
    query = sa.select(applied_plans.c.content).join(leased_nodes).where(leased_nodes.c.name == name)
    leases = AppliedPlan.FromString(tx.run(query).scalar() or b"").leases
    return any(lease.id == name and lease.state < Lease.STATE_RELEASING for lease in leases)


def record_launch(tx: Transaction, plan: AppliedPlan, lease: Lease) -> None:
    tx.run(leased_nodes.insert(), {"name": lease.id, "plan_id": int(plan.id)})


def new_plan_id(tx: Transaction, user: str, request_id: str, vm_types: Iterable[VmType]) -> int:
    """`save_plan` must follow in the same transaction."""
    offers = PlanLeasesRequest(vm_types=vm_types).SerializeToString()
    values = {"user": user, "request_id": request_id or None, "offers": offers}
    return tx.insert(applied_plans.insert(), values | {"version": 0, "running": True, "content": b""})


def save_plan(tx: Transaction, plan: AppliedPlan) -> AppliedPlan:
    """Returns the plan as it reads now."""
    change = applied_plans.update().filter_by(id=int(plan.id))
    tx.run(
        change.values(
            version=applied_plans.c.version + 1,
            running=plan.state == AppliedPlan.STATE_RUNNING,
            content=plan.SerializeToString(),
        )
    )
    return read_plan(tx, int(plan.id))


def read_plan(tx: Transaction, plan_id: int) -> AppliedPlan:
    for plan in _plans(tx, _PLANS.filter_by(id=plan_id)):
        return plan
    raise NotFoundError(f"There is no applied plan {plan_id}. `elastrain leases` lists them.")


def offers_of(tx: Transaction, plan_id: int) -> Iterable[VmType]:
    content = tx.run(sa.select(applied_plans.c.offers).filter_by(id=plan_id)).scalar_one()
    return PlanLeasesRequest.FromString(content).vm_types


def plan_of_request(tx: Transaction, user: str, request_id: str) -> AppliedPlan | None:
    return next(iter(_plans(tx, _PLANS.filter_by(user=user, request_id=request_id))), None)


def running_plans(tx: Transaction) -> list[AppliedPlan]:
    return _plans(tx, _PLANS.filter_by(running=True).order_by("id"))


def page_of_plans(tx: Transaction, before_id: int | None, size: int) -> list[AppliedPlan]:
    query = _PLANS.order_by(applied_plans.c.id.desc()).limit(size)
    return _plans(tx, query if before_id is None else query.where(applied_plans.c.id < before_id))


def _plans(tx: Transaction, query: sa.Select[Any]) -> list[AppliedPlan]:
    plans = []
    for row in tx.run(query).all():
        plan = AppliedPlan.FromString(row.content)
        plan.etag = str(row.version)
        _fill_in_leases(tx, plan)
        _fill_in_tasks(tx, plan)
        plans.append(plan)
    return plans


def _names_of(plan: AppliedPlan) -> sa.Select[Any]:
    return sa.select(leased_nodes.c.name).filter_by(plan_id=int(plan.id))


def _fill_in_leases(tx: Transaction, plan: AppliedPlan) -> None:
    rows = tx.run(sa.select(nodes.c.name, nodes.c.online).where(nodes.c.name.in_(_names_of(plan))))
    online = {row.name: row.online for row in rows}
    for lease in plan.leases:
        lease.ClearField("online")
        if lease.id in online:
            lease.online = online[lease.id]
        lease.cost_usd = _cost(lease, plan.terms.billing == BILLING_HOURLY, int(tx.now))
    plan.cost_usd = sum(lease.cost_usd for lease in plan.leases)


def _cost(lease: Lease, hourly: bool, now: int) -> float:
    if lease.state == Lease.STATE_PLANNED or (lease.state == Lease.STATE_RELEASED and not lease.existed):
        return 0.0
    end = lease.end_time.seconds or now
    seconds = (end if lease.overstayed else min(end, lease.shutdown_time.seconds)) - lease.launch_time.seconds
    hours = max(math.ceil(seconds / 3600), 1) if hourly else max(seconds, 60) / 3600
    return hours * lease.vm_type.usd_per_hour


def _fill_in_tasks(tx: Transaction, plan: AppliedPlan) -> None:
    query = sa.select(jobs.c.id, jobs.c.state, jobs.c.held_since, jobs.c.resumable, jobs.c.device_type)
    found = {row.id: row for row in tx.run(query.where(jobs.c.id.in_([int(t.job_id) for t in plan.tasks])))}
    present = sa.select(workers.c.job_id, workers.c.node).where(workers.c.ended_at.is_(None))
    held = {(row.job_id, row.node) for row in tx.run(present.where(workers.c.node.in_(_names_of(plan))))}
    for task in plan.tasks:
        job = found[int(task.job_id)]
        task.job_state = Job.State.Value(f"STATE_{job.state.upper()}")
        task.bound_to_gpu_type = bool(job.resumable and job.device_type)
        task.ClearField("hold_time")
        if (job.id, task.lease) in held:
            task.hold_time.seconds = int(job.held_since)
