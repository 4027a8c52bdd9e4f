"""A job's step time and start, beside plain `fit` and a MultiWorkerMirroredStrategy loop.

The batch is 256, and each operation has one thread. TensorFlow still runs independent operations side by
side, so one process can use both cores. `--one-core` stops that, in the baselines too. Use two idle cores.

    python benchmarks/steps.py [--model cnn] [--steps 100] [--one-core] [--skip mirrored checkpoints]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import MODELS, WORKLOAD, Commits, await_size, cluster, wait_for
from elastrain import Client, Job

WARM_UP_STEPS = 3
TURNS = 5
DEFAULT_INTERVAL_SECONDS = 30
ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

SAME_ALLOCATOR = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
"""The one that a job on a CPU slot gets."""


class Contender(NamedTuple):
    """It trains without end, and is held still except in its turns."""

    commits: Commits
    processes: list[psutil.Process]
    first_step_seconds: float

    def take_turn(self, steps: int) -> list[float]:
        before = len(self.commits.times())
        for process in self.processes:
            process.resume()
        while len(self.commits.times()) <= before + steps:
            if any(process.status() == psutil.STATUS_ZOMBIE for process in self.processes):
                sys.exit("A training process has ended.")
            time.sleep(0.1)
        for process in self.processes:
            process.suspend()
        return self.commits.gaps()[before:]  # less the step that it was held in


def plain_fit(model: str, cleanup: contextlib.ExitStack) -> Contender:
    commits, began = Commits(), time.time()
    command = [sys.executable, "train.py", model, str(commits.path)]
    process = psutil.Popen(
        command, cwd=WORKLOAD, env=os.environ | ONE_THREAD | SAME_ALLOCATOR, stderr=subprocess.DEVNULL
    )
    cleanup.callback(process.kill)
    Contender(commits, [process], 0).take_turn(WARM_UP_STEPS)
    return Contender(commits, [process], commits.times()[0] - began)


def elastic(client: Client, model: str, workers: int, cleanup: contextlib.ExitStack) -> Contender:
    commits, began = Commits(), time.time()
    job = submit(client, model, commits, workers, checkpoint_interval="1h")
    cleanup.callback(job.cancel)
    await_size(job, workers)
    commits.await_more(job, WARM_UP_STEPS)
    processes = [psutil.Process(worker.pid) for worker in job.status().workers]
    for process in processes:
        process.suspend()
        cleanup.callback(process.resume)
    return Contender(commits, processes, commits.times()[0] - began)


def submit(client: Client, model: str, commits: Commits, workers: int, checkpoint_interval: str) -> Job:
    return client.submit(
        ["python", "train.py", model, str(commits.path)],
        workdir=WORKLOAD,
        workers=workers,
        logical_workers=4,
        checkpoint_interval=checkpoint_interval,
        env={
            "ELASTRAIN_SILENCE_SECONDS": "3600",
            "TF_NUM_INTEROP_THREADS": os.getenv("TF_NUM_INTEROP_THREADS", "0"),
        },
    )


def median_steps(contenders: list[Contender], steps: int) -> list[float]:
    """In turns, since a machine's speed drifts by more than the differences that are measured."""
    gaps: list[list[float]] = [[] for _ in contenders]
    began, others_before = time.monotonic(), cpu_seconds_of_others(contenders)
    for _ in range(TURNS):
        for contender, own in zip(contenders, gaps, strict=True):
            own += contender.take_turn(-(-steps // TURNS))
    others = (cpu_seconds_of_others(contenders) - others_before) / (time.monotonic() - began)
    print(f"  other processes, the cluster's services among them, used {others:.0%} of a core")
    return [statistics.median(own) for own in gaps]


def cpu_seconds_of_others(contenders: list[Contender]) -> float:
    machine = psutil.cpu_times()
    own = sum(sum(process.cpu_times()[:2]) for each in contenders for process in each.processes)
    return machine.user + machine.nice + machine.system - own


def mirrored(client: Client, model: str, steps: int) -> float:
    commits = Commits()
    command = ["python", "mirrored.py", model, str(commits.path), str(steps + WARM_UP_STEPS)]
    job = client.submit(
        command,
        workdir=WORKLOAD,
        workers=2,
        resize="restart",
        env={"TF_NUM_INTEROP_THREADS": os.getenv("TF_NUM_INTEROP_THREADS", "0")},
    )
    wait_for(job, lambda: job.wait().state == "succeeded")
    return statistics.median(commits.gaps()[WARM_UP_STEPS:])


def checkpoint_seconds(client: Client, model: str, interval_seconds: int) -> float:
    """What one checkpoint adds: all time beyond the median step, over three intervals."""
    commits = Commits()
    job = submit(client, model, commits, 1, f"{interval_seconds}s")
    commits.await_more(job, WARM_UP_STEPS)
    began = time.time()
    wait_for(job, lambda: time.time() - began > 3 * interval_seconds)
    gaps = commits.gaps(began)
    job.cancel()
    return (sum(gaps) - len(gaps) * statistics.median(gaps)) / (sum(gaps) / interval_seconds)


def report(name: str, ours: float, baseline: float) -> None:
    print(
        f"  {name:<28} {ours * 1000:7.1f} ms / {baseline * 1000:6.1f} ms = {ours / baseline:.2f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--skip", nargs="+", choices=["mirrored", "checkpoints"], default=[])
    args = parser.parse_args()
    if args.one_core:
        os.environ["TF_NUM_INTEROP_THREADS"] = "1"

    cores = "one core a process" if args.one_core else "TensorFlow's own inter-op threads"
    print(f"{args.model}, on CPU slots, with 4 logical workers and {cores}; median steps of {args.steps}")
    with cluster(slots=3) as client:
        with contextlib.ExitStack() as cleanup:
            contenders = [plain_fit(args.model, cleanup)]
            contenders += [elastic(client, args.model, workers, cleanup) for workers in (1, 2)]
            plain, one, two = median_steps(contenders, args.steps)
        report("one worker / plain fit", one, plain)
        report("one worker / two workers", one, two)
        report(
            "to first step / plain fit", contenders[1].first_step_seconds, contenders[0].first_step_seconds
        )
        if "mirrored" not in args.skip:
            report("two workers / mirrored loop", two, mirrored(client, args.model, args.steps))
        if "checkpoints" not in args.skip:
            # Often, but so that most steps are still without one.
            seconds = checkpoint_seconds(client, args.model, max(3, round(8 * one)))
            share = seconds / DEFAULT_INTERVAL_SECONDS
            print(f"  a checkpoint adds {seconds * 1000:.0f} ms: {share:.1%} at the default interval")


if __name__ == "__main__":
    main()
