"""How long the command takes, against importing gRPC. Each figure is the median of runs that take turns."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.cluster import Cluster

RUNS = 30


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.up("--slots", "2")
        for _ in range(10):
            cluster.submit("true").wait()
        commands = {
            "import grpc": [sys.executable, "-c", "import grpc"],
            "elastrain --help": [cluster.program, "--help"],
            "elastrain jobs": [cluster.program, "jobs"],
        }
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(RUNS):
            for name, command in commands.items():
                began = time.perf_counter()
                subprocess.run(command, env=cluster.env, capture_output=True, check=True)
                seconds[name].append(time.perf_counter() - began)
    baseline = statistics.median(seconds["import grpc"])
    for name, times in seconds.items():
        print(f"{name:<18}{statistics.median(times) * 1000:5.0f} ms  {statistics.median(times) / baseline:.2f}")


if __name__ == "__main__":
    main()
