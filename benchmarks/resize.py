"""The pause of a live resize, and of a killed worker, beside stop, checkpoint and restart of the same job.

A pause is the longest gap between two commits, from the request until the job trains at its new size, less
the median step over that time. So it includes any stall while a newcomer warms up.

    python benchmarks/resize.py [--model cnn] [--rounds 3]
"""

import argparse
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import MODELS, WORKLOAD, Commits, await_size, cluster, wait_for
from elastrain import Job


def measure(
    job: Job, commits: Commits, disturb: Callable[[], object], workers: int
) -> tuple[float, float, float]:
    """The pause, the time until the job had that many workers, and the median step."""
    commits.await_more(job, 5)
    began = time.time()
    disturb()
    await_size(job, workers)
    reached = time.time() - began
    commits.await_more(job, 5)
    return max(commits.gaps(began)) - commits.median_step(began), reached, commits.median_step(began)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with cluster(slots=2) as client:
        commits = Commits()
        command = ["python", "train.py", args.model, str(commits.path)]
        job = client.submit(command, workdir=WORKLOAD, workers=1, logical_workers=4)

        def restart(workers: int) -> None:
            job.pause()
            job.resize(workers)
            job.resume()

        def kill_a_worker() -> None:
            victim = job.status().workers[1].pid
            os.kill(victim, signal.SIGKILL)
            wait_for(job, lambda: victim not in [worker.pid for worker in job.status().workers])

        disturbances = {
            "live, 1 to 2": (lambda: job.resize(2), 2),
            "killed worker, 1 of 2": (kill_a_worker, 2),
            "live, 2 to 1": (lambda: job.resize(1), 1),
            "restart, 1 to 2": (lambda: restart(2), 2),
            "restart, 2 to 1": (lambda: restart(1), 1),
        }
        found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in disturbances}
        for _ in range(args.rounds):
            for name, (disturb, workers) in disturbances.items():
                found[name].append(measure(job, commits, disturb, workers))
        job.cancel()

    print(f"{args.model}, on CPU slots; medians of {args.rounds} rounds")
    print(f"{'':<22} {'pause':>9} {'longest':>9} {'in steps':>9} {'to size':>8} {'restart / this':>15}")
    pauses = {name: statistics.median(each[0] for each in rounds) for name, rounds in found.items()}
    for name, rounds in found.items():
        _, reached, step = (statistics.median(column) for column in zip(*rounds, strict=True))
        baseline = pauses["restart, 1 to 2" if "1 to 2" in name else "restart, 2 to 1"]
        print(
            f"{name:<22} {pauses[name] * 1000:>7.0f}ms {max(rounds)[0] * 1000:>7.0f}ms "
            f"{pauses[name] / step:>9.1f} {reached:>7.1f}s {baseline / pauses[name]:>15.0f}"
        )


if __name__ == "__main__":
    main()
