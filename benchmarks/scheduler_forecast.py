"""Simulation: how near the first `expected_start` that a job is told comes to its start.

python -m benchmarks.scheduler_forecast DATA/pollux workloads [--count 2]

The jobs of Pollux's workloads keep their sizes and cannot resume, so that they queue, on 16 nodes of 4 GPUs.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import median

from elastrain_gpu_expander.forecast import foretell
from elastrain_gpu_expander.model.snapshot import Change, Job, Snapshot
from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.simulation.replay import replay
from elastrain_gpu_expander.simulation.rules import LIVE
from elastrain_gpu_expander.simulation.trace import TraceJob, read_profiles, read_workload, uniform_nodes

SHORTEST_WAIT_SECONDS = 60


def waits(jobs: list[TraceJob], most_padding: float) -> list[tuple[float | None, float]]:
    """Foretold and real, for each job that waited. A time limit is up to so many times a job's length."""
    rng, limits, told = random.Random(0), {}, {}
    for job in jobs:
        slowest = max(s for shape, s in job.profile.step_seconds.items() if shape.workers == job.rigid_size)
        fastest = min(s for shape, s in job.profile.step_seconds.items() if shape.workers == job.rigid_size)
        length = job.profile.total_steps * (fastest + slowest) / 2 + 2 * LIVE.start_seconds
        limits[job.name] = length * rng.uniform(1, most_padding)

    def as_submitted(job: Job) -> Job:
        left = max(limits[job.id] - job.device_seconds / job.min_workers, 1)
        return replace(job, resumable=False, seconds_allowed=left)

    def policy(cluster: Snapshot, now: float) -> dict[str, Change]:
        cluster = replace(cluster, jobs=tuple(map(as_submitted, cluster.jobs)))
        changes = decide(cluster, now)
        if any(change.queue_place and name not in told for name, change in changes.items()):
            for name, forecast in foretell(cluster, changes, now).items():
                told.setdefault(name, (now, forecast.start))
        return changes

    runs = replay(jobs, uniform_nodes(16, 4), policy, LIVE.knowing(speeds=False, lengths=True), rigid=True)
    starts = {run.trace.name: min(span.start_seconds for span in run.spans) for run in runs}
    found = [(start and start - at, starts[name] - at) for name, (at, start) in told.items()]
    return [(foretold, real) for foretold, real in found if max(foretold or 0, real) >= SHORTEST_WAIT_SECONDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds step_times.csv and the sets of workloads")
    parser.add_argument("workloads", help="the set's folder")
    parser.add_argument("--count", type=int, default=2, help="of the workloads, from the first")
    arguments = parser.parse_args()
    profiles = read_profiles(arguments.folder)
    paths = sorted((arguments.folder / arguments.workloads).glob("*.csv"))[: arguments.count]
    print(
        "| time limits | jobs that wait | told a time | within a fifth | no later than that | median error |"
    )
    print("| --- " * 6 + "|")
    for label, padding in [("about their lengths", 1), ("1 to 2 times their lengths", 2)]:
        found = [each for path in paths for each in waits(read_workload(path, profiles), padding)]
        errors = [real / foretold - 1 for foretold, real in found if foretold]
        shares = [len(errors), sum(abs(each) <= 0.2 for each in errors), sum(each <= 0.2 for each in errors)]
        cells = [
            label,
            len(found),
            *(f"{each / len(found):.0%}" for each in shares),
            f"{median(errors):+.0%}",
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
