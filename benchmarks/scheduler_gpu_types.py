"""Simulation: generated jobs with Gavel's speeds on K80s, P100s and V100s, with types seen or hidden.

python -m benchmarks.scheduler_gpu_types DATA/gavel
"""

import argparse
import csv
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from elastrain_gpu_expander.model.snapshot import Change, Node, Snapshot
from elastrain_gpu_expander.model.throughput import Shape, Speeds
from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.simulation.replay import Policy, replay
from elastrain_gpu_expander.simulation.report import summarise
from elastrain_gpu_expander.simulation.rules import LIVE
from elastrain_gpu_expander.simulation.trace import Profile, TraceJob, uniform_nodes

TYPES = ("k80", "p100", "v100")
JOBS, SEEDS = 60, range(3)


def read_step_times(path: Path) -> list[dict[Shape, float]]:
    """On one GPU, for each model that runs on all types."""
    models: dict[str, dict[Shape, float]] = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if (row["placement"], row["gpus"]) == ("packed", "1") and (
                speed := float(row["steps_per_second"])
            ):
                models.setdefault(row["model"], {})[Shape(row["gpu"], 1, 1)] = 1 / speed
    return [times for times in models.values() if len(times) == len(TYPES)]


def generate_jobs(models: list[dict[Shape, float]], per_hour: float, seed: int) -> list[TraceJob]:
    """Poisson arrivals. Lengths on a V100 are log-uniform from 5 minutes to 3 hours."""
    rng, now, jobs = random.Random(seed), 0.0, []
    for n in range(JOBS):
        now += rng.expovariate(per_hour / 3600)
        times, seconds = rng.choice(models), 300 * 36 ** rng.random()
        jobs.append(TraceJob(f"job{n}", now, 1, Profile(seconds / times[Shape("v100", 1, 1)], times)))
    return jobs


def blind(nodes: list[Node]) -> Policy:
    """The same policy, to which all devices look alike."""
    alike = tuple(
        replace(node, devices=tuple(replace(d, type="GPU") for d in node.devices)) for node in nodes
    )

    def policy(cluster: Snapshot, now: float) -> dict[str, Change]:
        jobs = tuple(replace(job, speeds=Speeds()) for job in cluster.jobs)
        return decide(Snapshot(cluster.users, alike, jobs), now)

    return policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds throughputs.csv")
    models = read_step_times(parser.parse_args().folder / "throughputs.csv")
    print("| jobs an hour | type-blind | speeds learnt | speeds given |\n| --- | --- | --- | --- |")
    for per_hour in (3, 6, 12):
        means: list[list[float]] = [[], [], []]
        for seed in SEEDS:
            # Each type leads the list once, since the list's order is all that a blind policy goes by.
            nodes = [uniform_nodes(1, 4, TYPES[(seed + n) % 3])[0] for n in range(3)]
            jobs = generate_jobs(models, per_hour, seed)
            for column, policy, given in zip(
                means, [blind(nodes), decide, decide], [True, False, True], strict=True
            ):
                runs = replay(jobs, nodes, policy, LIVE.knowing(speeds=given, lengths=True), rigid=True)
                column.append(summarise("elastrain", runs, nodes).mean_jct_seconds)
        print(
            f"| {per_hour} | " + " | ".join(f"{fmean(column):.0f} s" for column in means) + " |", flush=True
        )


if __name__ == "__main__":
    main()
