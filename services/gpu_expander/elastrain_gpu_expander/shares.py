"""Users' fair shares, and the jobs that come before them so that nothing starves."""

from collections import defaultdict
from dataclasses import dataclass

from elastrain_gpu_expander.snapshot import Job
from elastrain_gpu_expander.survey import ROUNDING, Survey

PATIENCE_SECONDS = 30.0
"""A new job that has waited this long can get the reservation."""
TURN_SECONDS = 1800.0
"""Jobs that cannot run side by side take turns of this length."""


@dataclass(frozen=True)
class Shares:
    weights: dict[str, float]
    """Each user's weight, lowered by their recent use."""
    devices: dict[str, float]
    reserved: Job | None
    """The job that has waited longest of those that their owners' shares entitle to run."""
    on_turn: set[str]
    """Jobs that had to wait for their start, and are not suspended until their turn is over."""


def fair_shares(survey: Survey) -> Shares:
    footprints = {job.id: _footprint(survey, job) if job.shares else job.gpus for job in survey.jobs}
    wanted: defaultdict[str, float] = defaultdict(float)
    for job in survey.jobs:
        wanted[job.user] += job.max_workers * footprints[job.id]
    users, capacity = survey.cluster.users, survey.devices.total() - len(survey.crowded_out)
    capacity = capacity or len(survey.crowded_out)
    per_weight = max(capacity, 1) / (sum(users[name].weight for name in wanted) or 1)
    # Who has lately held just their share counts half as much as who has held nothing.
    weights = {
        name: users[name].weight / (1 + users[name].recent_devices / (per_weight * users[name].weight))
        for name in wanted
    }
    devices = _fill(
        {name: min(count, survey.quota(name)) for name, count in wanted.items()}, weights, capacity
    )

    overdue, on_turn = [], []
    ahead: defaultdict[str, float] = defaultdict(float)
    booked: defaultdict[str, float] = defaultdict(float)
    for job in sorted(survey.jobs, key=lambda job: -job.priority):
        booked[job.user] += survey.devices_at(job, job.min_workers)
        in_quota = booked[job.user] <= survey.quota(job.user) + ROUNDING
        if not job.gpus or (in_quota and ahead[job.user] + ROUNDING < devices[job.user]):
            if not job.staying:
                was_suspended = job.resumable and job.device_seconds > 0
                if survey.now - job.waiting_since >= (TURN_SECONDS if was_suspended else PATIENCE_SECONDS):
                    overdue.append(job)
            elif job.waiting_since + PATIENCE_SECONDS <= job.held_since > survey.now - TURN_SECONDS:
                on_turn.append(job)
        ahead[job.user] += job.min_workers * footprints[job.id]
    reserved = min(overdue, key=lambda job: job.waiting_since, default=None)
    if (
        reserved
    ):  # shares slip into gaps one by one, and their overlapping turns would never leave a card empty
        on_turn = [job for job in on_turn if not job.shares or job.waiting_since <= reserved.waiting_since]
    return Shares(weights, devices, reserved, {job.id for job in on_turn})


def _footprint(survey: Survey, job: Job) -> float:
    """The devices that a worker with a share keeps from others like it.

    By its fraction alone, a user would be entitled to more jobs than the cards can hold, and those would
    suspend each other in turns.
    """
    side_by_side = [
        (survey.roomiest[name].offered_bytes or 0) // share
        for name in survey.devices
        if job.takes(name) and (share := survey.share_bytes(job, name))
    ]
    return job.gpus / min(min(side_by_side, default=1), survey.cluster.jobs_per_card)


def _fill(wanted: dict[str, float], weights: dict[str, float], capacity: float) -> dict[str, float]:
    """In proportion to weight, with what one user does not want going to the others."""
    shares, weight_left = {}, sum(weights.values())
    for name in sorted(wanted, key=lambda name: wanted[name] / weights[name]):
        shares[name] = min(wanted[name], capacity * weights[name] / max(weight_left, weights[name]))
        capacity -= shares[name]
        weight_left -= weights[name]
    return shares
