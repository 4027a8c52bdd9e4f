"""The job manager's CPU time for each start, while few and while many short jobs wait for four slots.

python benchmarks/scheduler_queue.py [--waiting 200 10000] [--starts 100] [--users 2]

The services, NATS and the node are real processes. It needs the tests' tools: `make quick` fetches them.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

_WARM_UP_STARTS = 12  # by then every job has been told its reason and its place
_SWEEP_SIZE = 500


def cost_of_a_start(waiting: int, starts: int, users: int) -> tuple[float, float, float]:
    """In seconds: the job manager's CPU time, the expander's, and the time that passes."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.serve("gpu-expander", "mem-controller", interval="10s")
        # So many that `waiting` of them wait halfway through the measurement.
        each = (waiting + _WARM_UP_STARTS + starts // 2) // users
        for client in [cluster.new_user()[0] for _ in range(users)]:
            for first in range(0, each, _SWEEP_SIZE):
                numbers = range(first, min(first + _SWEEP_SIZE, each))
                client.submit_sweep({"n": numbers}, ["true"], workdir=cluster.workdir)
        cluster.join("node", "--slots", "4", "--no-isolate-users")
        services = [psutil.Process(cluster.processes[name].pid) for name in ("job-manager", "gpu-expander")]

        def reading_after(count: int) -> list[float]:
            def started() -> int:  # from the log, since a call would cost the job manager time
                return (cluster.folder / "job-manager.log").read_text().count("It is running.")

            wait_for(lambda: started() >= count or time.sleep(0.1), 900)
            return [started(), *(sum(each.cpu_times()[:2]) for each in services), time.monotonic()]

        before = reading_after(_WARM_UP_STARTS)
        after = reading_after(_WARM_UP_STARTS + starts)
    count, manager, expander, seconds = (end - start for start, end in zip(before, after, strict=True))
    return manager / count, expander / count, seconds / count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--waiting", type=int, nargs="+", default=[200, 10_000])
    parser.add_argument("--starts", type=int, default=100)
    parser.add_argument("--users", type=int, default=2)
    args = parser.parse_args()
    print(f"{'waiting':>8}{'job manager, ms':>18}{'ratio':>8}{'expander, ms':>15}{'elapsed, ms':>14}")
    baseline = 0.0
    for waiting in args.waiting:
        manager, expander, seconds = cost_of_a_start(waiting, args.starts, args.users)
        baseline = baseline or manager
        figures = f"{manager * 1000:>18.1f}{manager / baseline:>8.2f}{expander * 1000:>15.0f}"
        print(f"{waiting:>8}{figures}{seconds * 1000:>14.0f}", flush=True)


if __name__ == "__main__":
    main()
