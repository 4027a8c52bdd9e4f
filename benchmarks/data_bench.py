"""What the data benchmarks share: JPEG files, and a run of `workload/data_train.py` that can be steered."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import ELASTRAIN, SCRATCH, WORKLOAD, Commits, wait_for
from elastrain import Client
from examples.images.make_images import write_images

IMAGE_SIZE = 192
ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@contextlib.contextmanager
def images() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), IMAGE_SIZE)
        yield folder


@contextlib.contextmanager
def cluster(slots: int, cpus: int) -> Iterator[Client]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cluster is taken down
    with tempfile.TemporaryDirectory() as home:
        os.environ["ELASTRAIN_HOME"] = home
        for name in ("ELASTRAIN_ADDRESS", "ELASTRAIN_TOKEN"):
            os.environ.pop(name, None)
        up = [ELASTRAIN, "up", "--detach", "--port=0", f"--slots={slots}", f"--cpus={cpus}"]
        subprocess.run(up, check=True, capture_output=True)
        try:
            with Client() as client:
                yield client
        finally:
            subprocess.run([ELASTRAIN, "down", "--force"], check=True, capture_output=True)


class Run:
    def __init__(self, *arguments: object) -> None:
        self.commits = Commits()
        self._control = Path(tempfile.mkdtemp(dir=SCRATCH.name))
        self._command = list(map(str, ["data_train.py", self.commits.path, self._control, *arguments]))

    def submit(self, client: Client, **keys: object) -> "Run":
        self.job = client.submit(
            ["python", *self._command], workdir=WORKLOAD, checkpoint_interval="1h", **keys
        )
        return self

    def set(self, name: str, value: int) -> None:
        (self._control / name).write_text(str(value))

    def await_data_workers(self, count: int) -> None:
        wait_for(self.job, lambda: self.serving() == count)

    def serving(self) -> int:
        return len(self.job.status().data_workers)

    def steps_per_second(self, seconds: float, warm_up_steps: int = 10) -> float:
        """A mean, since batches arrive in bursts."""
        self.commits.await_more(self.job, warm_up_steps)
        return self._rate(seconds)

    def plain_steps_per_second(self, seconds: float, warm_up_seconds: float) -> float:
        """Without Elastrain."""
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, *self._command]
        with subprocess.Popen(command, cwd=WORKLOAD, env=os.environ | ONE_THREAD, **quiet) as process:
            try:
                while not self.commits.times():
                    if process.poll() is not None:
                        sys.exit(f"{command} failed.")
                    time.sleep(0.1)
                time.sleep(warm_up_seconds)
                return self._rate(seconds)
            finally:
                process.kill()

    def _rate(self, seconds: float) -> float:
        began = time.time()
        time.sleep(seconds)
        times = self.commits.times(began)
        return (len(times) - 1) / (times[-1] - times[0])
