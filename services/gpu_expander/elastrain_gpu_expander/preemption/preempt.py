"""Makes room for a job that comes before the fair shares, at the least harm to others.

Workers are taken from other jobs, the cheapest first, until the job fits. Those that it turns out not to need
are then given back, the dearest first. If it does not fit even so, nobody is touched.
"""

from collections.abc import Collection
from typing import NamedTuple

from elastrain_gpu_expander.allocation.fair_share import FairShares
from elastrain_gpu_expander.model.cluster_index import ROUNDING
from elastrain_gpu_expander.model.snapshot import Job, Worker
from elastrain_gpu_expander.placement.plan import Plan


class _Cut(NamedTuple):
    job: Job
    before: list[Worker]
    after: list[Worker]


def preempt_for(plan: Plan, job: Job, shares: FairShares, closed: Collection[str] = ()) -> bool:
    """Place the job's minimum outside the `closed` nodes and return True, or leave the plan as it was."""

    def place() -> bool:
        plan.improve(job, job.min_workers, plan.index.pools(job), closed)
        return plan.has_minimum(job)

    def fits() -> bool:
        had = plan.planned[job.id]
        is_placed = place()
        plan.assign(job, had)
        return is_placed

    if plan.has_minimum(job) or place():
        return True
    made = []
    for cut in _cuts_by_harm(plan, job, shares):
        plan.assign(cut.job, cut.after)
        made.append(cut)
        if fits():
            break
    else:
        for cut in reversed(made):
            plan.assign(cut.job, cut.before)
        return False
    for cut in reversed(made):
        if plan.planned[cut.job.id] == cut.after:
            plan.assign(cut.job, cut.before)
            if not fits():
                plan.assign(cut.job, cut.after)
    if job.urgent:
        plan.evicted.update(cut.job.id for cut in made if not plan.planned[cut.job.id])
    return place()


def _cuts_by_harm(plan: Plan, job: Job, shares: FairShares) -> list[_Cut]:
    """Shrinks, then suspensions, and for an urgent job freezes and then stops that lose work, least first."""
    index = plan.index

    def excess(other: Job) -> float:
        return plan.devices_of[other.user] - shares.devices[other.user]

    holders = [each for each in index.jobs if each.staying and plan.planned[each.id] and each is not job]
    shrinks, suspensions, losses = [], [], []
    for other in sorted(holders, key=lambda each: (-excess(each), each.priority, -each.held_since)):
        workers = plan.planned[other.id]
        while other.live and len(workers) > other.floor:
            shrinks.append(_Cut(other, workers, workers := workers[:-1]))
        if other.urgent:
            continue
        if not job.urgent:
            is_within_share = (
                job.id in shares.next_in_backlog and other.user != job.user and excess(other) <= ROUNDING
            )
            if other.resumable and not is_within_share and not shares.keeps_its_turn(other, against=job):
                suspensions.append(_Cut(other, workers, []))
        elif index.as_submitted(other).resumable:
            suspensions.append(_Cut(other, workers, []))
        else:
            losses.append(_Cut(other, workers, []))
    return [
        *shrinks,
        *suspensions,
        *sorted(losses, key=lambda cut: (not cut.job.can_freeze, cut.job.device_seconds)),
    ]
