"""Which jobs of a user with many may wait while the user's others grow.

With a minimum for every job, a crowded share runs all of them slowly. Most end sooner if they take turns.
"""

from typing import NamedTuple

from elastrain_gpu_expander.allocation.fair_share import TURN_SECONDS, FairShares
from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.snapshot import Job

_MOST_SIDE_BY_SIDE = 8
"""A user with no more jobs than this has the minimum of each before any grows."""
_MOST_BEGUN = 1.5
"""In shares. Without a limit, each job of a long queue would be started only to be measured and suspended."""


class Deferral(NamedTuple):
    ranked: set[str]
    """Their minimums compete with growth, by value."""
    last: set[str]
    """They have not begun, and suspend nobody."""
    on_trial: set[str]
    """Nothing is known of their speeds, so they start on one node, where a guess is least wrong."""

    def yields_its_turn(self, job: Job, shares: FairShares) -> bool:
        """To its owner's other jobs, unless it has waited long or needs more than the owner's share."""
        has_waited_long = job.held_since - job.waiting_since >= TURN_SECONDS
        in_share = job.min_workers * job.gpus <= shares.devices[job.user]
        return job.id in self.ranked and in_share and not has_waited_long


def deferral(index: ClusterIndex, shares: FairShares) -> Deferral:
    by_user: dict[str, list[Job]] = {}
    for job in index.jobs:
        if job.gpus:
            by_user.setdefault(job.user, []).append(job)
    result = Deferral(set(), set(), set())
    for user, jobs in by_user.items():
        if len(jobs) <= _MOST_SIDE_BY_SIDE:
            continue
        result.on_trial.update(
            job.id for job in jobs if job.resumable and not (_has_begun(job) or job.speeds.measured)
        )
        lowest = min(job.priority for job in jobs)
        ranked = [job.id for job in jobs if job.priority == lowest and _can_wait(index, job)]
        if not ranked:
            continue
        result.ranked.update(ranked)
        room = _MOST_BEGUN * shares.devices[user]
        for job in sorted(jobs, key=lambda job: not _has_begun(job)):
            room -= job.min_workers * index.new_portion(job)
            if room < 0 and job.priority == lowest and not _has_begun(job):
                result.last.add(job.id)
    return result


def _has_begun(job: Job) -> bool:
    return bool(job.workers or job.device_seconds)


def _can_wait(index: ClusterIndex, job: Job) -> bool:
    """It loses nothing by a stop, and enough is known of it to rank it."""
    is_known = job.device_seconds > 0 and bool(job.speeds.measured)
    return (
        is_known and job.resumable and not job.urgent and job.floor == job.min_workers and index.is_plain(job)
    )
