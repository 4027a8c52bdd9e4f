"""SchedulingService."""

import asyncio
import time

from elastrain.v1 import scheduling_service_pb2 as pb
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.api.snapshots import Snapshots
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import plans, views
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.jobs import Note
from elastrain_job_manager.store.transaction import Transaction


class SchedulingApi:
    def __init__(self, database: Database, samples: Samples) -> None:
        self._database = database
        self._samples = samples
        self._snapshots = Snapshots(samples)
        self._taking = asyncio.Lock()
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
        # Shielded, since the thread of a call that is cancelled goes on, and must keep the lock.
        return await asyncio.shield(self._take(request.since))

    async def _take(self, since: str) -> pb.Snapshot:
        async with self._taking:
            jobs = await self._database.scheduled_jobs()
            return await self._database.read(lambda tx: self._snapshots.take(tx, jobs, since))

    async def ApplyPlan(self, request: pb.ApplyPlanRequest, caller: Caller) -> pb.ApplyPlanResponse:
        return pb.ApplyPlanResponse(
            skipped_job_ids=await self._database.write(lambda tx: _apply(tx, request.plan))
        )

    async def AnnounceQuote(
        self, request: pb.AnnounceQuoteRequest, caller: Caller
    ) -> pb.AnnounceQuoteResponse:
        await self._database.write(lambda tx: tx.add_event(Event.TYPE_LEASE_QUOTED, request.message[:1000]))
        return pb.AnnounceQuoteResponse()


def _apply(tx: Transaction, plan: pb.Plan) -> list[str]:
    tx.explain(
        [Note(int(c.job_id), int(c.etag), c.reason, c.queue_place) for c in plan.changes if _only_explains(c)]
    )
    for each in (each for each in plan.forecasts if each.job_id.isdecimal()):
        tx.foretell(int(each.job_id), each.start_time.seconds or None, each.unknown)
    changes = [change for change in plan.changes if not _only_explains(change)]
    named = tx.jobs_by_id({int(change.job_id) for change in changes if change.job_id.isdecimal()})
    jobs, users = {str(job.id): job for job in named}, {user.name: user for user in tx.users()}
    targets = {name for c in changes for name in [*(each.node for each in c.start), *c.start_data_workers]}
    nodes = {node.name: node for node in tx.nodes(targets | {w.node for job in named for w in job.workers})}
    with_quota = {job.user for job in named if users[job.user].quota is not None}
    bookings = plans.Bookings(tx.jobs_holding_for(targets, with_quota))
    skipped = []
    for change in changes:
        applied = False
        if job := jobs.get(change.job_id):
            with tx.changing(job):
                applied = plans.apply_change(
                    job, change, users[job.user], nodes, bookings, tx.traceparent, tx.now
                )
        if not applied:
            skipped.append(change.job_id)
    return skipped


def _only_explains(change: pb.JobChange) -> bool:
    is_plain = all(
        field.name in ("job_id", "etag", "reason", "queue_place") for field, _ in change.ListFields()
    )
    return is_plain and change.job_id.isdecimal() and change.etag.isdecimal()
