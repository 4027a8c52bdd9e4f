"""SchedulingService."""

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager import lifecycle, plans, views
from elastrain_job_manager.access import Caller
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction


class SchedulingApi:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def GetSnapshot(self, request: pb.GetSnapshotRequest, caller: Caller) -> pb.Snapshot:
        return await self._database.read(_snapshot)

    async def ApplyPlan(self, request: pb.ApplyPlanRequest, caller: Caller) -> pb.ApplyPlanResponse:
        return pb.ApplyPlanResponse(
            skipped_job_ids=await self._database.write(lambda tx: _apply(tx, request.plan))
        )

    async def AnnounceQuote(
        self, request: pb.AnnounceQuoteRequest, caller: Caller
    ) -> pb.AnnounceQuoteResponse:
        await self._database.write(lambda tx: tx.add_event(Event.TYPE_LEASE_QUOTED, request.message[:1000]))
        return pb.AnnounceQuoteResponse()


def _snapshot(tx: Transaction) -> pb.Snapshot:
    jobs = tx.scheduled_jobs()
    states = tx.states_of(job_id for job in jobs for job_id in job.spec.after)
    snapshot = pb.Snapshot(users=map(views.user, tx.users()), nodes=views.nodes_with_grants(tx.nodes(), jobs))
    for job in jobs:
        low, high = (0, 0) if lifecycle.awaited_jobs(job, states) else lifecycle.usable_range(job)
        demand = snapshot.jobs.add(
            job=views.public_job(job),
            min_workers=low,
            max_workers=high,
            resumable=lifecycle.can_be_suspended(job),
            device_type=job.device_type,
        )
        for speed in job.speeds:
            figures = {key: speed[key] for key in ("workers", "nodes", "step_seconds")}
            demand.speeds.add(device_types=speed["types"], **figures)
        demand.held.FromMilliseconds(round((job.held_seconds + tx.now - (job.held_since or tx.now)) * 1000))
        for timestamp, seconds in [
            (demand.wait_time, job.waiting_since or job.created_at),
            (demand.hold_time, job.held_since),
            (demand.size_time, job.sized_at),
        ]:
            if seconds:
                timestamp.FromMilliseconds(round(seconds * 1000))
    snapshot.read_time.FromMilliseconds(round(tx.now * 1000))
    return snapshot


def _apply(tx: Transaction, plan: pb.Plan) -> list[str]:
    jobs = {str(job.id): job for job in tx.scheduled_jobs()}
    users = {user.name: user for user in tx.users()}
    nodes = {node.name: node for node in tx.nodes()}
    bookings = plans.Bookings(jobs.values())
    skipped = []
    for change in plan.changes:
        applied = False
        if job := jobs.get(change.job_id):
            with tx.changing(job):
                applied = plans.apply_change(
                    job, change, users[job.user], nodes, bookings, tx.traceparent, tx.now
                )
        if not applied:
            skipped.append(change.job_id)
    return skipped
