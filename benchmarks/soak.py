"""Random resizes and kills, one after another. The job must end on the digest of an undisturbed run.

python benchmarks/soak.py [--faults 100] [--seed 0]
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import WORKLOAD, Commits, cluster, wait_for
from elastrain import Job

SLOTS = 3


def disturb(job: Job, rng: random.Random) -> str:
    status = job.status()
    others = [worker.pid for worker in status.workers + status.standby_workers if worker.pid and worker.rank]
    kind = rng.choices(["resize", "killed worker", "killed chief"], [12, 6 if others else 0, 1])[0]
    if kind == "resize":
        job.resize(rng.choice([size for size in range(1, SLOTS + 1) if str(size) != status.spec["workers"]]))
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(others) if kind == "killed worker" else status.workers[0].pid, signal.SIGKILL)
    return kind


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)

    with cluster(SLOTS) as client:
        commits = Commits()
        stop_at = commits.path.with_suffix(".stop")  # both runs end at the step that this file will name
        keys = {"workdir": WORKLOAD, "logical_workers": 4, "seed": args.seed, "checkpoint_interval": "2s"}
        command = ["python", "soak.py", str(commits.path), str(stop_at)]
        job = client.submit(command, **keys)
        faults: Counter[str] = Counter()
        for _ in range(args.faults):
            commits.await_more(job, 2)
            # Most faults strike a job at full size, and the others one that is still growing.
            if rng.random() < 0.6:
                wait_for(job, lambda: str(len((status := job.status()).workers)) == status.spec["workers"])
            time.sleep(rng.uniform(0, 0.5))
            faults[disturb(job, rng)] += 1
        commits.await_more(job, 2)
        stop_at.write_text(str(job.status().step + 100))
        disturbed = job.wait()
        undisturbed = client.submit(command, **keys).wait()

    print(f"On CPU slots, {dict(faults)} led to {len(disturbed.resizes)} changes of size")
    for name, status in [("disturbed", disturbed), ("undisturbed", undisturbed)]:
        print(f"{name:<12} {status.state} at step {status.step}: {status.weights_sha256}")
    sys.exit(disturbed.state != "succeeded" or disturbed.weights_sha256 != undisturbed.weights_sha256)


if __name__ == "__main__":
    main()
