"""How soon a job trains at its new size, and how soon after its last `fit` it holds only one device.

The script sleeps before `fit`, as one that loads its data does. The baseline starts Python and builds the
same model. It runs while the job trains on one worker, as an added worker's start does.

    python benchmarks/growth.py [--model cnn] [--rounds 5] [--seconds-before-fit 20]
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import MODELS, WORKLOAD, Commits, await_size, cluster, wait_for
from elastrain import Client


def growth(client: Client, model: str, rounds: int, seconds_before_fit: int) -> None:
    commits, ours, baseline = Commits(), [], []
    command, env = (
        ["python", "train.py", model, str(commits.path)],
        {"SECONDS_BEFORE_FIT": seconds_before_fit},
    )
    job = client.submit(command, workdir=WORKLOAD, workers=1, logical_workers=4, env=env)
    commits.await_more(job, 5)
    for number in range(rounds):
        began = time.monotonic()
        build = [sys.executable, "-c", f"import models; models.build({model!r})"]
        subprocess.run(build, cwd=WORKLOAD, check=True, capture_output=True)
        baseline.append(time.monotonic() - began)

        began = time.monotonic()
        job.resize(2)
        wait_for(job, lambda number=number: len(job.status().resizes) > 2 * number)
        ours.append(time.monotonic() - began)
        job.resize(1)
        await_size(job, 1)
        commits.await_more(job, 5)
    job.cancel()
    grown, built = statistics.median(ours), statistics.median(baseline)
    print(f"To a step at the new size / to build = {grown:.1f} s / {built:.1f} s = {grown / built:.2f}")


def release(client: Client, model: str) -> None:
    commits, steps = Commits(), 400
    command = ["python", "train.py", model, str(commits.path), str(steps)]
    job = client.submit(
        command, workdir=WORKLOAD, workers=2, logical_workers=4, env={"SECONDS_AFTER_FIT": 600}
    )
    await_size(job, 2)
    wait_for(job, lambda: len(commits.times()) >= steps)
    await_size(job, 1)
    print(f"It holds one device {time.time() - commits.times()[-1]:.1f} s after its last step")
    job.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds-before-fit", type=int, default=20)
    args = parser.parse_args()
    with cluster(slots=2) as client:
        growth(client, args.model, args.rounds, args.seconds_before_fit)
        release(client, args.model)


if __name__ == "__main__":
    main()
