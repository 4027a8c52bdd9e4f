"""NodeTunnelService."""

import time
from collections.abc import AsyncGenerator, AsyncIterator

from elastrain.v1 import node_tunnel_service_pb2 as pb
from elastrain.v1.tunnel_service_pb2 import OpenTunnelRequest
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import idle_pause
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction
from elastrain_job_manager.switchboard import Switchboard


class NodeTunnelApi:
    def __init__(self, database: Database, switchboard: Switchboard, pause_idle_seconds: float) -> None:
        self._database, self._switchboard, self._limit_seconds = database, switchboard, pause_idle_seconds

    def ListenForCalls(self, request: pb.ListenForCallsRequest, caller: Caller) -> AsyncGenerator[pb.Call]:
        return self._switchboard.calls_for(caller.name)

    async def AnswerCall(
        self, requests: AsyncIterator[pb.AnswerCallRequest], caller: Caller
    ) -> AsyncIterator[OpenTunnelRequest]:
        first = await anext(requests, pb.AnswerCallRequest())
        async for request in self._switchboard.answer(caller.name, first.call_id, requests).outgoing():
            yield request

    async def ReportIdleness(
        self, request: pb.ReportIdlenessRequest, caller: Caller
    ) -> pb.ReportIdlenessResponse:
        def idle_seconds(job: JobRecord) -> float | None:
            is_its_own = job.chief is not None and job.chief.node == caller.name
            return request.idle_seconds.get(job.chief.id) if job.chief and is_its_own else None

        def review(tx: Transaction) -> None:
            for job in tx.jobs_by_id(due):
                if (seconds := idle_seconds(job)) is not None:
                    with tx.changing(job):
                        idle_pause.review(job, seconds, self._limit_seconds, tx.now)

        due = {
            job.id
            for job in await self._database.scheduled_jobs()
            if job.workers
            and (seconds := idle_seconds(job)) is not None
            and idle_pause.is_due(job, seconds, self._limit_seconds, time.time())
        }
        if due:
            await self._database.write(review)
        return pb.ReportIdlenessResponse(interval_seconds=min(self._limit_seconds / 8 or 60, 5))
