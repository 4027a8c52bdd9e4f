"""A job's step time and start, beside plain `fit` and a MultiWorkerMirroredStrategy loop.

Every process has one compute thread, and the batch is 256. Run it on two idle cores.

    python benchmarks/steps.py [--model cnn|10MB|100MB] [--steps 100]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import MODELS, WORKLOAD, Commits, await_size, cluster, wait_for
from elastrain import Client, Job

WARM_UP_STEPS = 5
FREQUENT_SECONDS = 4
DEFAULT_INTERVAL_SECONDS = 30
ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def plain_fit(model: str, steps: int) -> tuple[float, float]:
    """Its step, and the time to its first."""
    commits, began = Commits(), time.time()
    command = [sys.executable, "train.py", model, str(commits.path), str(steps + WARM_UP_STEPS)]
    subprocess.run(command, cwd=WORKLOAD, env=os.environ | ONE_THREAD, check=True, capture_output=True)
    return statistics.median(commits.gaps()[WARM_UP_STEPS:]), commits.times()[0] - began


def mirrored(client: Client, model: str, steps: int) -> float:
    commits = Commits()
    command = ["python", "mirrored.py", model, str(commits.path), str(steps + WARM_UP_STEPS)]
    job = client.submit(command, workdir=WORKLOAD, workers=2, resize="restart")
    wait_for(job, lambda: job.wait().state == "succeeded")
    return statistics.median(commits.gaps()[WARM_UP_STEPS:])


def step_at(job: Job, commits: Commits, workers: int, steps: int) -> float:
    job.resize(workers)
    await_size(job, workers)
    commits.await_more(job, WARM_UP_STEPS)
    began = time.time()
    commits.await_more(job, steps)
    return commits.median_step(began)


def elastic(client: Client, model: str, steps: int, logical_workers: int) -> tuple[float, float, float]:
    """Its step on one worker and on two, and the time from submit to its first."""
    commits, began = Commits(), time.time()
    command = ["python", "train.py", model, str(commits.path)]
    job = client.submit(command, workdir=WORKLOAD, logical_workers=logical_workers, checkpoint_interval="1h")
    one, two = (step_at(job, commits, workers, steps) for workers in (1, 2))
    job.cancel()
    return one, two, commits.times()[0] - began


def checkpoint_seconds(client: Client, model: str, steps: int) -> float:
    """What one checkpoint adds: all time beyond the median step, with one due every few seconds."""
    commits = Commits()
    command = ["python", "train.py", model, str(commits.path)]
    job = client.submit(
        command, workdir=WORKLOAD, logical_workers=4, checkpoint_interval=f"{FREQUENT_SECONDS}s"
    )
    commits.await_more(job, WARM_UP_STEPS)
    began = time.time()
    wait_for(job, lambda: len(commits.times(began)) > steps and time.time() - began > 4 * FREQUENT_SECONDS)
    gaps = commits.gaps(began)
    job.cancel()
    return (sum(gaps) - len(gaps) * statistics.median(gaps)) / (sum(gaps) / FREQUENT_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    with cluster(slots=2) as client:
        plain, plain_start = plain_fit(args.model, args.steps)
        one, two, start = elastic(client, args.model, args.steps, logical_workers=4)
        checkpoint = checkpoint_seconds(client, args.model, args.steps)
        strategy = mirrored(client, args.model, args.steps)

    print(f"{args.model}, on CPU slots, with 4 logical workers; median steps of {args.steps}")
    for name, ours, baseline in [
        ("one worker / plain fit", one, plain),
        ("two workers / mirrored loop", two, strategy),
        ("one worker / two workers", one, two),
        ("to first step / plain fit", start, plain_start),
    ]:
        print(f"  {name:<28} {ours * 1000:7.0f} ms / {baseline * 1000:5.0f} ms = {ours / baseline:.2f}")
    share = checkpoint / DEFAULT_INTERVAL_SECONDS
    print(f"  a checkpoint adds {checkpoint * 1000:.0f} ms: {share:.1%} at the default interval")


if __name__ == "__main__":
    main()
