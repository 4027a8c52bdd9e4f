"""Any jobs, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from elastrain.base.job_status import JobStatus
from elastrain.sdk.session import Session
from elastrain.v1.history_service_pb2 import CompareJobsRequest


@dataclass(frozen=True)
class Comparison:
    jobs: list[JobStatus]
    """Best first."""
    metrics: list[str]
    """The one that ranks them, and then the others."""
    best: JobStatus | None
    summary: str
    differences: dict[str, dict[str, str]]
    """By a label such as `flag --lr` or `library numpy`, and then by job id."""
    more_differences: int
    """How many are left out for their number."""


def compare_jobs(
    session: Session, jobs: Sequence[JobStatus], by: str | None, highest_first: bool | None
) -> Comparison:
    with_id = {job.id: job for job in jobs}
    request = CompareJobsRequest(job_ids=with_id, by=by or "", highest_first=highest_first)
    reply = session.call(session.history.CompareJobs, request)
    return Comparison(
        jobs=[with_id[job.id] for job in reply.ranking.jobs],
        metrics=list(reply.ranking.metrics),
        best=with_id.get(reply.ranking.best_job_id),
        summary=reply.ranking.summary,
        differences={
            f"{each.kind} {each.name}": dict(sorted(each.values.items())) for each in reply.differences
        },
        more_differences=reply.left_out,
    )
