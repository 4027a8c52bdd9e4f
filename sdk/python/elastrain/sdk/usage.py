"""Who has held how much, and when."""

from dataclasses import dataclass
from datetime import datetime

from elastrain.sdk.session import Session
from elastrain.v1.history_service_pb2 import GetUsageRequest

_SPLITS = {
    "user": GetUsageRequest.SPLIT_UNSPECIFIED,
    "job": GetUsageRequest.SPLIT_JOB,
    "tag": GetUsageRequest.SPLIT_TAG,
    "node": GetUsageRequest.SPLIT_NODE,
    "gpu-type": GetUsageRequest.SPLIT_GPU_TYPE,
}


@dataclass(frozen=True)
class UsageRow:
    start: str
    end: str
    user: str
    """Empty when split by tag, node or type of GPU."""
    gpu_hours: float
    data_worker_hours: float
    jobs: int
    idle_gpu_hours: float = 0.0
    """The part of `gpu_hours` that was held but not used."""
    job: str | None = None
    name: str | None = None
    """Of that job."""
    tag: str | None = None
    """Empty for the jobs that have none."""
    node: str | None = None
    gpu_type: str | None = None


def fetch_usage(session: Session, moments: list[datetime], user: str, split: str) -> list[UsageRow]:
    field = split.replace("-", "_")
    request = GetUsageRequest(user=user, split=_SPLITS[split])
    for moment in moments:
        request.boundaries.add().FromDatetime(moment)
    usage = session.call(session.history.GetUsage, request)
    return [
        UsageRow(
            start=moments[row.period].isoformat(timespec="seconds"),
            end=moments[row.period + 1].isoformat(timespec="seconds"),
            user=row.user,
            gpu_hours=round(row.device_seconds / 3600, 6),
            data_worker_hours=round(row.data_worker_seconds / 3600, 6),
            jobs=row.job_count,
            idle_gpu_hours=round(row.idle_device_seconds / 3600, 6),
            name=row.display_name or None,
            **({} if split == "user" else {field: row.group}),
        )
        for row in usage.rows
    ]
