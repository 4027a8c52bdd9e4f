"""Users' fair shares, and the jobs that come before them so that nothing starves."""

from collections import Counter
from dataclasses import dataclass

from elastrain_gpu_expander.snapshot import Job
from elastrain_gpu_expander.survey import Survey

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
    wanted: Counter[str] = Counter()
    for job in survey.jobs:
        wanted[job.user] += job.max_workers * job.gpus
    users, capacity = survey.cluster.users, survey.devices.total()
    per_weight = max(capacity, 1) / (sum(users[name].weight for name in wanted) or 1)
    # Who has lately held just their share counts half as much as who has held nothing.
    weights = {
        name: users[name].weight / (1 + users[name].recent_devices / (per_weight * users[name].weight))
        for name in wanted
    }
    devices = _fill(
        {name: min(count, survey.quota(name)) for name, count in wanted.items()}, weights, capacity
    )

    overdue, on_turn = [], set()
    ahead: Counter[str] = Counter()
    for job in sorted(survey.jobs, key=lambda job: -job.priority):
        need = job.min_workers * job.gpus
        if not need or (
            ahead[job.user] < devices[job.user] and ahead[job.user] + need <= survey.quota(job.user)
        ):
            if not job.staying:
                was_suspended = job.resumable and job.device_seconds > 0
                if survey.now - job.waiting_since >= (TURN_SECONDS if was_suspended else PATIENCE_SECONDS):
                    overdue.append(job)
            elif job.waiting_since + PATIENCE_SECONDS <= job.held_since > survey.now - TURN_SECONDS:
                on_turn.add(job.id)
        ahead[job.user] += need
    return Shares(weights, devices, min(overdue, key=lambda job: job.waiting_since, default=None), on_turn)


def _fill(wanted: dict[str, int], weights: dict[str, float], capacity: float) -> dict[str, float]:
    """In proportion to weight, with what one user does not want going to the others."""
    shares, weight_left = {}, sum(weights.values())
    for name in sorted(wanted, key=lambda name: wanted[name] / weights[name]):
        shares[name] = min(wanted[name], capacity * weights[name] / max(weight_left, weights[name]))
        capacity -= shares[name]
        weight_left -= weights[name]
    return shares
