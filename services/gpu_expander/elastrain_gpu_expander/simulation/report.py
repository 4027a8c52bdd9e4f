"""What a replay came to. `simulate --json` prints these same fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from elastrain_gpu_expander.model.snapshot import Node
from elastrain_gpu_expander.simulation.run import Run


@dataclass(frozen=True)
class JobReport:
    name: str
    submit_seconds: float
    start_seconds: float
    end_seconds: float
    gpu_seconds: float
    resizes: int
    """Every change of its workers after its first start: also a move, or a resume."""


@dataclass(frozen=True)
class Report:
    policy: str
    mean_jct_seconds: float
    p99_jct_seconds: float
    makespan_seconds: float
    """From the first submission to the last end."""
    utilisation: float
    """The part of the GPUs' time that jobs held, over the makespan."""
    resizes: int
    fairness: float
    """Jain's index of each job's pace against having the cluster to itself. 1: all are slowed alike."""
    worst_slowdown: float
    """The most times as long as a job took as it would have with the cluster to itself."""
    jobs: list[JobReport]


def summarise(policy: str, runs: Sequence[Run], nodes: Sequence[Node]) -> Report:
    jobs = [
        JobReport(
            name=run.trace.name,
            submit_seconds=run.trace.submit_seconds,
            start_seconds=min(span.start_seconds for span in run.spans),
            end_seconds=run.end_seconds,
            gpu_seconds=sum(span.end_seconds - span.start_seconds for span in run.spans),
            resizes=run.resizes,
        )
        for run in runs
    ]
    capacity = sum(len(node.devices) for node in nodes)
    times = [job.end_seconds - job.submit_seconds for job in jobs]
    paces = [_seconds_alone(run, capacity) / seconds for run, seconds in zip(runs, times, strict=True)]
    makespan = max(job.end_seconds for job in jobs) - min(job.submit_seconds for job in jobs)
    return Report(
        policy=policy,
        mean_jct_seconds=fmean(times),
        p99_jct_seconds=_percentile(times, 0.99),
        makespan_seconds=makespan,
        utilisation=sum(job.gpu_seconds for job in jobs) / (capacity * makespan),
        resizes=sum(job.resizes for job in jobs),
        fairness=fmean(paces) ** 2 / fmean(pace**2 for pace in paces),
        worst_slowdown=1 / min(paces),
        jobs=jobs,
    )


def _seconds_alone(run: Run, capacity: int) -> float:
    profile = run.trace.profile
    return profile.total_steps * min(
        s for shape, s in profile.step_seconds.items() if shape.workers <= capacity
    )


def _percentile(values: list[float], part: float) -> float:
    ordered, place = sorted(values), part * (len(values) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)
