"""SchedulingService."""

import time

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager import lifecycle, memory, plans, views
from elastrain_job_manager.access import Caller
from elastrain_job_manager.samples import Samples
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction


class SchedulingApi:
    def __init__(self, database: Database, samples: Samples) -> None:
        self._database = database
        self._samples = samples
        self.asked_at = time.time()
        """When a service last read the jobs, which tells that one is alive."""

    async def GetSnapshot(self, request: pb.GetSnapshotRequest, caller: Caller) -> pb.Snapshot:
        if request.nodes_only:
            return pb.Snapshot(
                nodes=await self._database.read(
                    lambda tx: views.nodes_with_grants(tx.nodes(), [], self._samples)
                )
            )
        self.asked_at = time.time()
        return await self._database.read(lambda tx: _snapshot(tx, self._samples))

    async def ApplyPlan(self, request: pb.ApplyPlanRequest, caller: Caller) -> pb.ApplyPlanResponse:
        return pb.ApplyPlanResponse(
            skipped_job_ids=await self._database.write(lambda tx: _apply(tx, request.plan))
        )

    async def AnnounceQuote(
        self, request: pb.AnnounceQuoteRequest, caller: Caller
    ) -> pb.AnnounceQuoteResponse:
        await self._database.write(lambda tx: tx.add_event(Event.TYPE_LEASE_QUOTED, request.message[:1000]))
        return pb.AnnounceQuoteResponse()


def _snapshot(tx: Transaction, samples: Samples) -> pb.Snapshot:
    jobs, nodes = tx.scheduled_jobs(), tx.nodes()
    states = tx.states_of(job_id for job in jobs for job_id in job.spec.after)
    snapshot = pb.Snapshot(
        users=map(views.user, tx.users()), nodes=views.nodes_with_grants(nodes, jobs, samples)
    )
    for job in jobs:
        low, high = (0, 0) if lifecycle.awaited_jobs(job, states) else lifecycle.usable_range(job)
        demand = snapshot.jobs.add(
            job=views.public_job(job),
            min_workers=low,
            max_workers=high,
            resumable=lifecycle.can_be_suspended(job),
            device_type=job.device_type,
            pinned_node=job.pinned_node,
        )
        demand.min_data_workers, demand.wanted_data_workers = lifecycle.data_worker_range(job)
        for worker in job.workers:
            if new := worker.successor:
                demand.regrants.add(
                    worker_id=worker.id, grant_bytes=new["grant_bytes"], cap_bytes=new["cap_bytes"]
                )
        if job.ran_out_at_bytes:
            demand.job.memory_use.largest_device_bytes = memory.largest_device_bytes(job, nodes)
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
    holding = tx.holding_jobs()
    named = {int(change.job_id) for change in plan.changes if change.job_id.isdecimal()}
    jobs = {str(job.id): job for job in holding + tx.jobs_by_id(named - {job.id for job in holding})}
    users = {user.name: user for user in tx.users()}
    nodes = {node.name: node for node in tx.nodes()}
    bookings = plans.Bookings(holding)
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
