"""Users' fair shares, and the claims that come before them so that nothing starves.

A waiting job draws a claim, a number like those in a shop, once its owner's share entitles it to run. The
order of claims is not that of submissions: each job of a backlog draws its number only as it moves up, and so
stands behind a job that another user has submitted meanwhile.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.snapshot import Job
from elastrain_kit.weighted_shares import weighted_shares

PATIENCE_SECONDS = 30.0
"""A job with a claim is overdue once it has waited this long."""
TURN_SECONDS = 1800.0
"""Jobs that cannot run side by side take turns of this length."""


@dataclass(frozen=True)
class FairShares:
    weights: dict[str, float]
    """Each user's weight, lowered by their recent use."""
    devices: dict[str, float]
    claimants: list[Job]
    """The jobs that lack their minimum though their owners' shares entitle them to it, by claim."""
    claims: dict[str, int]
    """Those of the claimants, including the ones that were just drawn."""
    next_claim: int
    overdue: set[str]
    next_in_backlog: set[str]
    """Claimants for which their owners' running jobs will make room. They push no user below their share."""
    on_turn: set[str]
    """Jobs that had to wait for their start, and are not suspended until their turn is over."""

    @cached_property
    def first_overdue(self) -> Job | None:
        return next((job for job in self.claimants if job.id in self.overdue), None)

    def keeps_its_turn(self, job: Job, against: Job) -> bool:
        """A job that overtook the claimant was only backfill."""
        return job.id in self.on_turn and job.claim < self.claims[against.id]


def fair_shares(index: ClusterIndex) -> FairShares:
    footprints = {job.id: _footprint(index, job) if job.shares else job.gpus for job in index.jobs}
    wanted: defaultdict[str, float] = defaultdict(float)
    for job in index.jobs:
        wanted[job.user] += job.max_workers * footprints[job.id]
    users, capacity = index.cluster.users, index.devices.total() - len(index.crowded_out)
    capacity = capacity or len(index.crowded_out)
    per_weight = max(capacity, 1) / (sum(users[name].weight for name in wanted) or 1)
    # Who has lately held just their share counts half as much as who has held nothing.
    weights = {
        name: users[name].weight / (1 + users[name].recent_devices / (per_weight * users[name].weight))
        for name in wanted
    }
    devices = weighted_shares(
        {name: min(count, index.quota(name)) for name, count in wanted.items()}, weights, capacity
    )

    entitled = _entitled(index, devices, footprints)
    claimants = [job for job in entitled if _may_claim(index, job)]
    claimants.sort(key=lambda job: (not job.claim, job.claim, job.waiting_since))
    claims, next_claim = {}, max((job.claim for job in index.cluster.jobs), default=0) + 1
    for job in claimants:
        claims[job.id] = job.claim or next_claim
        next_claim += not job.claim
    overdue = {job.id for job in claimants if job.staying or _waited(index, job) >= PATIENCE_SECONDS}
    on_turn = _on_turn(index, entitled, claimants, claims)
    held: defaultdict[str, float] = defaultdict(float)
    for job in entitled:
        held[job.user] += index.portion_of(job.staying)
    next_in_backlog = {
        job.id
        for job in claimants
        if not job.staying and 0 < index.devices_at(job, job.min_workers) <= held[job.user]
    }
    return FairShares(weights, devices, claimants, claims, next_claim, overdue, next_in_backlog, on_turn)


def _entitled(index: ClusterIndex, devices: dict[str, float], footprints: dict[str, float]) -> list[Job]:
    """Each user's jobs, by priority and age, until they fill the user's share.

    There are no shares of CPUs. Of a user's jobs without devices, those that run count, and the next one.
    """
    entitled = []
    ahead: defaultdict[str, float] = defaultdict(float)
    booked: defaultdict[str, float] = defaultdict(float)
    waits_for_cpus: set[str] = set()
    for job in sorted(index.jobs, key=lambda job: -job.priority):
        if not job.gpus:
            if job.staying or job.user not in waits_for_cpus:
                entitled.append(job)
            if _may_claim(index, job):
                waits_for_cpus.add(job.user)
        elif ahead[job.user] + ROUNDING < devices[job.user]:
            booked[job.user] += index.devices_at(job, job.min_workers)
            if booked[job.user] <= index.quota(job.user) + ROUNDING:
                entitled.append(job)
            ahead[job.user] += job.min_workers * footprints[job.id]
    return entitled


def _on_turn(
    index: ClusterIndex, entitled: list[Job], claimants: list[Job], claims: dict[str, int]
) -> set[str]:
    """A job has a turn if it waited long, or if its claim put it before an older backlog."""
    numbers = [claims[job.id] for job in claimants]
    waits = (math.inf if job.workers else job.waiting_since for job in reversed(claimants))
    oldest_from = list(accumulate(waits, min, initial=math.inf))[::-1]
    return {
        job.id
        for job in entitled
        if job.staying
        and job.held_since > index.now - TURN_SECONDS
        and (
            job.waiting_since + PATIENCE_SECONDS <= job.held_since
            or oldest_from[bisect_right(numbers, job.claim)] < job.waiting_since
        )
    }


def _may_claim(index: ClusterIndex, job: Job) -> bool:
    if job.workers:  # it gave up devices outside a fit, say, and now needs them back
        return job.live and 0 < len(job.staying) < job.min_workers and bool(index.pools(job))
    was_suspended = job.resumable and job.device_seconds > 0
    return not was_suspended or _waited(index, job) >= TURN_SECONDS


def _waited(index: ClusterIndex, job: Job) -> float:
    """A clock that was set back must not make a job wait for it to catch up."""
    return abs(index.now - job.waiting_since)


def _footprint(index: ClusterIndex, job: Job) -> float:
    """The devices that a worker with a share keeps from others like it.

    By its fraction alone, a user would be entitled to more jobs than the cards can hold, and those would
    suspend each other in turns.
    """
    side_by_side = [
        (index.roomiest[name].offered_bytes or 0) // share
        for name in index.devices
        if job.takes(name) and (share := index.share_bytes(job, name))
    ]
    return job.gpus / min(min(side_by_side, default=1), index.cluster.jobs_per_card)
