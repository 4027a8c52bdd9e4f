"""How long the command takes beside importing gRPC, and how much an idle cluster holds.

python benchmarks/footprint.py
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import ELASTRAIN, WORKLOAD, cluster

ROUNDS = 30


def seconds_of(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    commands = {
        "import grpc": [sys.executable, "-c", "import grpc"],
        "elastrain --help": [ELASTRAIN, "--help"],
        "elastrain jobs": [ELASTRAIN, "jobs"],
    }
    with cluster(slots=4) as client:
        for job in [client.submit("true", workdir=WORKLOAD) for _ in range(20)]:
            job.wait()
        rounds = [[seconds_of(command) for command in commands.values()] for _ in range(ROUNDS)]
        record = Path(os.environ["ELASTRAIN_HOME"], "cluster/up/cluster.json")
        root = psutil.Process(json.loads(record.read_text())["pid"])
        resident = {
            process.name(): process.memory_info().rss / 1e6
            for process in [root, *root.children(recursive=True)]
        }

    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"Medians of {ROUNDS} alternating rounds, with 20 finished jobs")
    for name, seconds in zip(commands, medians, strict=True):
        print(f"  {name:<28} {seconds * 1000:4.0f} ms   {seconds / medians[0]:.2f}")
    parts = ", ".join(f"{name} {size:.0f}" for name, size in resident.items())
    print(f"Idle cluster: {sum(resident.values()):.0f} MB resident ({parts})")


if __name__ == "__main__":
    main()
