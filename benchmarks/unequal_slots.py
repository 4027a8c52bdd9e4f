"""A job on one fast and one half-speed slot, against the same job on the fast one alone. Use two idle cores.

python benchmarks/unequal_slots.py [--loop hand] [--logical-workers 12] [--steps 20]

Each worker is pinned to a core. The slow one shares its core with a busy loop, which takes half of it.
With --simulated, sleeps stand for the devices' work, so that other work on the machine matters little.
"""

import argparse
import contextlib
import os
import statistics
import sys
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import WORKLOAD, Commits, await_size, cluster
from benchmarks.torch_steps import submit
from elastrain import Client, Job

SETTLING_STEPS = 15  # the chief times every fifth pass, and goes by the median of seven


def pin(pid: int, core: int) -> None:
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})


def median_step(job: Job, commits: Commits, cores: list[int], settling: int, steps: int) -> float:
    job.resize(len(cores))
    await_size(job, len(cores))
    for worker, core in zip(job.status().workers, cores, strict=True):
        pin(worker.pid, core)
    commits.await_more(job, settling + steps)
    return statistics.median(commits.gaps()[-steps:])


def simulated(client: Client, logical_workers: int, steps: int) -> None:
    commits, seconds = Commits(), []
    command = ["python", "paced_model.py", str(commits.path)]
    job = client.submit(command, workdir=WORKLOAD, workers=1, logical_workers=logical_workers)
    for size, settling in [(1, 2), (2, 6)]:
        job.resize(size)
        await_size(job, size)
        commits.await_more(job, settling + steps)
        seconds.append(statistics.median(commits.gaps()[-steps:]))
    alone, both = seconds
    print(f"The fast slot alone: {alone * 1000:.0f} ms. Both: {both * 1000:.0f} ms.")
    print(f"That is {alone / both:.2f} times as fast. At best: 1.50. With even shares: 1.00.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", default="hand", choices=["hand", "lightning"])
    parser.add_argument("--logical-workers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--simulated", action="store_true")
    args = parser.parse_args()
    fast, slow = sorted(os.sched_getaffinity(0))[:2]
    # With more slots than cores, the scheduler leaves the sizes to this script.
    with cluster(os.cpu_count() + 1) as client, contextlib.ExitStack() as cleanup:
        if args.simulated:
            simulated(client, args.logical_workers, args.steps)
            return
        keys = {"workers": 1, "logical_workers": args.logical_workers}
        job = submit(client, args.loop, commits := Commits(), cleanup, {"ROWS": "192"}, **keys)
        commits.await_more(job, 2)
        # In a session of its own, like a worker, since the kernel may share a core out by sessions.
        busy = psutil.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        cleanup.callback(busy.kill)
        pin(busy.pid, slow)
        before = median_step(job, commits, [fast], 2, args.steps // 2)
        slow_alone = median_step(job, commits, [slow], 2, args.steps // 4)
        both = median_step(job, commits, [fast, slow], SETTLING_STEPS, args.steps)
        alone = (before + median_step(job, commits, [fast], 2, args.steps // 2)) / 2
    print(f"The fast slot alone: {alone * 1000:.0f} ms. The slow one: {slow_alone * 1000:.0f} ms.")
    print(f"Both: {both * 1000:.0f} ms, which is {alone / both:.2f} times as fast as the fast one.")
    print(f"At best: {1 + alone / slow_alone:.2f}. With even shares: {2 * alone / slow_alone:.2f}.")


if __name__ == "__main__":
    main()
