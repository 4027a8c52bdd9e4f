"""The time of one decision on generated clusters, at full size and at a tenth.

python -m benchmarks.scheduler_scale [--against COMMIT]
"""

import argparse
import random
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

from benchmarks import earlier
from elastrain_gpu_expander.model.snapshot import Device, Job, Node, Snapshot, User, Worker
from elastrain_gpu_expander.model.throughput import Shape, Speeds
from elastrain_gpu_expander.policy import decide

NOW = 1e6
CARD_BYTES = 32 * 1024**3
TYPES = ("V100", "A100", "H100")


def empty_cluster(jobs: int, gpus: int) -> Snapshot:
    """Nodes of 8 GPUs of three types, a user for every 50 jobs, and no job started."""
    rng = random.Random(0)
    nodes = tuple(
        Node(f"n{n}", 64, tuple(Device(f"n{n}/{d}", TYPES[n % 3], CARD_BYTES) for d in range(8)))
        for n in range(gpus // 8)
    )
    users = {
        f"u{n}": User(rng.choice([1, 1, 2]), rng.choice([None, 64]), rng.uniform(0, 40))
        for n in range(jobs // 50)
    }
    queued = tuple(
        Job(
            str(n),
            f"u{rng.randrange(len(users))}",
            min_workers=(low := rng.choice([1, 1, 1, 1, 2, 4, 8])),
            max_workers=(high := low * rng.choice([1, 2, 4, 8])),
            logical_workers=high,
            live=(live := rng.random() < 0.8),
            resumable=not live or rng.random() < 0.8,
            gpu_types=rng.choice([(), (), (), TYPES[1:]]),
            waiting_since=NOW - rng.uniform(0, 3600),
        )
        for n in range(jobs)
    )
    return Snapshot(users, nodes, queued)


def with_shares(cluster: Snapshot) -> Snapshot:
    """Every other job needs a part of a card, and no two need the same."""
    rng = random.Random(2)
    jobs = (
        replace(job, needed_bytes=round(rng.uniform(0.05, 0.7) * CARD_BYTES)) if n % 2 else job
        for n, job in enumerate(cluster.jobs)
    )
    return replace(cluster, jobs=tuple(jobs))


def busy_cluster(empty: Snapshot) -> Snapshot:
    """Hours after the first decision: the jobs that run have speeds, and a twentieth of them has ended."""
    rng, ids, changes, jobs = random.Random(1), count(1), decide(empty, NOW), []
    for job in empty.jobs:
        if not (start := changes[job.id].start):
            jobs.append(job)
        elif rng.random() > 0.05:
            workers = tuple(
                Worker(next(ids), each.node, (each.devices[0].id,), False, each.grant_bytes, each.shared)
                for each in start
            )
            shape = Shape(start[0].devices[0].type, len(workers), len({each.node for each in start}))
            known = {"speeds": Speeds({shape: rng.uniform(0.1, 1)}), "steps_left": 10 ** rng.uniform(2, 6)}
            jobs.append(replace(job, workers=workers, device_type=shape.device_type, **known))
    return replace(empty, jobs=tuple(jobs))


def seconds_to_decide(cluster: Snapshot) -> float:
    """The best of five, each on new objects, as after a restart of the service."""
    times = []
    for _ in range(5):
        jobs = tuple(replace(job, speeds=Speeds(job.speeds.measured)) for job in cluster.jobs)
        began = time.process_time()
        decide(replace(cluster, jobs=jobs), NOW)
        times.append(time.process_time() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="Release 0.2 is 9126b95.")
    commit, times = parser.parse_args().against, {}
    print("| cluster | 1,000 jobs, 800 GPUs | 10,000 jobs, 8,000 GPUs | ratio |\n| --- | --- | --- | --- |")
    empty = [empty_cluster(1000, 800), empty_cluster(10_000, 8000)]
    for name, clusters in [
        ("empty, all jobs waiting", empty),
        ("busy", map(busy_cluster, empty)),
        ("busy, half of the jobs with shares", map(busy_cluster, map(with_shares, empty))),
    ]:
        small, large = map(seconds_to_decide, clusters)
        print(f"| {name} | {small:.3f} s | {large:.2f} s | {large / small:.1f} |")
        times[name] = large
    if commit:
        table = earlier.output_at(commit, Path("benchmarks/scheduler_scale.py"))
        print(f"\nAt {commit}:\n\n{table}")
        for name, cells in earlier.rows_of(table).items():
            print(f"{name}: {float(cells[1].split()[0]) / times[name]:.1f} times as fast now")


if __name__ == "__main__":
    main()
