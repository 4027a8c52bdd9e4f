"""Who has held how much, and when."""

from dataclasses import dataclass
from datetime import datetime

from elastrain.sdk.session import Session
from elastrain.v1.history_service_pb2 import GetUsageRequest
from elastrain.v1.history_service_pb2_grpc import HistoryServiceStub


@dataclass(frozen=True)
class UsageRow:
    start: str
    end: str
    user: str
    gpu_hours: float
    data_worker_hours: float
    jobs: int


def fetch_usage(session: Session, moments: list[datetime], user: str) -> list[UsageRow]:
    request = GetUsageRequest(user=user)
    for moment in moments:
        request.boundaries.add().FromDatetime(moment)
    usage = session.call(HistoryServiceStub(session.connection.channel).GetUsage, request)
    return [
        UsageRow(
            start=moments[row.period].isoformat(timespec="seconds"),
            end=moments[row.period + 1].isoformat(timespec="seconds"),
            user=row.user,
            gpu_hours=round(row.device_seconds / 3600, 6),
            data_worker_hours=round(row.data_worker_seconds / 3600, 6),
            jobs=row.job_count,
        )
        for row in usage.rows
    ]
