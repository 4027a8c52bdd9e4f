"""Room for a job that comes before all shares: cleared at once, or else kept as it comes free."""

from collections.abc import Collection
from dataclasses import dataclass

from elastrain_gpu_expander.draft import Draft
from elastrain_gpu_expander.room import Layout
from elastrain_gpu_expander.snapshot import Job, Worker

_UNKNOWN_WAIT_SECONDS = 3600.0


@dataclass(frozen=True)
class Reservation:
    job: Job
    nodes: frozenset[str]
    wait_seconds: float
    """Until the jobs in its way are expected to be gone."""

    def lets_in(self, job: Job) -> bool:
        """Backfill: the job can be taken off again, or its time limit ends it soon enough."""
        ends_in_time = job.seconds_allowed is not None and job.seconds_allowed <= self.wait_seconds
        return job.resumable or ends_in_time or job.urgent


def clear_room(draft: Draft, job: Job, on_turn: Collection[str]) -> bool:
    """Place the job's minimum, taking no more from others than that needs: shrinks first, kills last."""
    others = [each for each in draft.survey.jobs if draft.planned[each.id] and each.staying]
    before = {other.id: draft.planned[other.id] for other in others}
    placed = _place(draft, job)
    for depth in range(3 if job.urgent else 2):
        if placed:
            break
        for other in others:
            may_suspend = other.resumable and not other.urgent and (job.urgent or other.id not in on_turn)
            if (depth == 1 and may_suspend) or (depth == 2 and not other.urgent):
                draft.assign(other, [])
            elif depth == 0 and other.live:
                draft.assign(other, before[other.id][: other.floor])
        placed = _place(draft, job)
    for other in sorted(others, key=lambda other: other.resumable):
        _give_back(draft, other, before[other.id], check_quota=placed and other.user == job.user)
    return placed


def reserve(draft: Draft, job: Job) -> Reservation:
    """The nodes that are closest to holding the job."""
    survey = draft.survey
    pinned = [other for other in survey.cluster.jobs if other.staying and not other.resumable]
    in_the_way: dict[str, list[Job]] = {name: [] for name in survey.open_names}
    for other in pinned:
        for worker in other.staying[: other.floor or None]:
            in_the_way.get(worker.node, []).append(other)
    choices = []
    for pool in survey.pools(job):
        layout: Layout = {}
        missing = job.min_workers
        for name in sorted(survey.open_names, key=lambda name: (len(in_the_way[name]), name)):
            if missing > 0 and (count := survey.whole.capacity(job, name, pool)):
                layout[name] = count
                missing -= count
        choices.append(layout)
    nodes = min(choices, key=lambda layout: sum(len(in_the_way[name]) for name in layout))
    ends = [survey.outlook(other).seconds_left() for name in nodes for other in in_the_way[name]]
    # Enough of them have to go for the job to fit, and the soonest go first.
    waits = sorted(_UNKNOWN_WAIT_SECONDS if end is None else end for end in ends)
    spare = sum(nodes.values()) - job.min_workers
    return Reservation(job, frozenset(nodes), waits[max(len(waits) - 1 - spare, 0)] if waits else 0.0)


def _place(draft: Draft, job: Job) -> bool:
    draft.improve(job, job.min_workers, draft.survey.pools(job))
    return bool(draft.planned[job.id])


def _give_back(draft: Draft, job: Job, before: list[Worker], *, check_quota: bool) -> None:
    kept = draft.planned[job.id]
    smaller = range(len(before) - 1, max(len(kept), job.floor - 1), -1) if job.live else ()
    for size in (len(before), *smaller):
        is_allowed = not check_quota or (size <= job.max_workers and draft.is_in_quota(job, before[:size]))
        if is_allowed and draft.room.is_spare(job, before[len(kept) : size]):
            draft.assign(job, before[:size])
            return
