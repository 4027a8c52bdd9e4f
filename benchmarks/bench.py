"""A real cluster on CPU slots, and the commit times of the jobs that run on it."""

import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from elastrain import Client, Job

ELASTRAIN = str(Path(sys.executable).with_name("elastrain"))
WORKLOAD = Path(__file__).parent / "workload"
SCRATCH = tempfile.TemporaryDirectory()
"""For files that jobs write too. They cannot see the cluster's home."""
MODELS = ("cnn", "deep_cnn", "resnet", "transformer", "10MB", "100MB", "embedding")


@contextlib.contextmanager
def cluster(slots: int, *flags: str) -> Iterator[Client]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the cluster is taken down
    with tempfile.TemporaryDirectory() as home:
        os.environ["ELASTRAIN_HOME"] = home
        for name in ("ELASTRAIN_ADDRESS", "ELASTRAIN_TOKEN"):
            os.environ.pop(name, None)
        subprocess.run(
            [ELASTRAIN, "up", "--detach", "--port=0", f"--slots={slots}", *flags],
            check=True,
            capture_output=True,
        )
        try:
            with Client() as client:
                yield client
        finally:
            subprocess.run([ELASTRAIN, "down", "--force"], check=True, capture_output=True)


class Commits:
    """The file to which a workload appends the time of each commit."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(dir=SCRATCH.name)
        os.close(descriptor)
        self.path = Path(name)

    def times(self, since: float = 0) -> list[float]:
        """From the last commit before `since` on."""
        times = [float(line) for line in self.path.read_text().split("\n")[:-1]]
        return times[max(sum(each < since for each in times) - 1, 0) :]

    def gaps(self, since: float = 0) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.times(since))]

    def median_step(self, since: float = 0) -> float:
        return statistics.median(self.gaps(since))

    def await_more(self, job: Job, count: int) -> None:
        wanted = len(self.times()) + count
        wait_for(job, lambda: len(self.times()) >= wanted)


def wait_for(job: Job, condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if job.status().ended or time.monotonic() > deadline:
            sys.exit(f"{job.status().reason}\n{b''.join(job.logs()).decode(errors='replace')[-3000:]}")
        time.sleep(0.25)


def await_size(job: Job, workers: int) -> None:
    wait_for(job, lambda: len((status := job.status()).workers) == workers and not status.standby_workers)
