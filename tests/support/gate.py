"""Holds a training script at chosen steps, so that faults come at a step and not at a time."""

import shlex
import shutil
import time

from tests.support.cluster import until
from tests.support.tools import ROOT

SCRIPTS = ROOT / "tests/runtime/frameworks/keras/scripts"


def copy_scripts(cluster):
    """Without the bytecode, which another pytest process may be writing."""
    shutil.copytree(
        SCRIPTS, cluster.workdir, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
    )


class GatedJob:
    """A script that uses `scripts/gate.py`, held after its first step."""

    def __init__(self, cluster, script="two_fits.py", *arguments, env=None, piped=False, **keys):
        copy_scripts(cluster)
        self._file = cluster.workdir.parent / f"gate-{time.monotonic_ns()}"
        self._allow(1)
        keys = {"seed": 7, "logical_workers": 4} | keys
        command = ["python", script, *arguments]
        self.job = cluster.submit(
            f"{shlex.join(command)} 2>&1 | cat" if piped else command,
            env={"GATE": self._file, **(env or {})},
            **keys,
        )

    def run_to(self, step):
        self._allow(step)
        return until(self.job, lambda status: status.step == step)

    def grow_to(self, workers):
        """Waits for the newcomers, which then take part from the next step on."""

        def are_ready(status):
            assert "stopped growing" not in status.reason, status.error_output
            assert "because" not in status.reason, status.reason
            ready = [worker for worker in status.standby_workers if worker.state == "ready"]
            return len(status.workers) + len(ready) == workers and status.step == self._step

        self.job.resize(workers)
        until(self.job, are_ready)
        self.run_to(self._step + 1)
        return until(
            self.job,
            lambda status: len(status.workers) == workers and status.resizes[-1].to_workers == workers,
        )

    def shrink_to(self, workers):
        self.job.resize(workers)
        until(self.job, lambda status: len(status.workers) == workers and not status.standby_workers)
        self.run_to(self._step + 1)
        return until(self.job, lambda status: status.resizes[-1].to_workers == workers)

    def creep_until(self, condition):
        """One step at a time, for a signal that takes effect at the end of a step."""
        while not condition(status := self.job.status()):
            before = self._step
            self._allow(before + 1)
            until(self.job, lambda status, before=before: status.step > before or condition(status))
        return status

    def release(self):
        self._allow(10**9)

    def _allow(self, step):
        self._step = step
        self._file.with_suffix(".new").write_text(str(step))
        self._file.with_suffix(".new").replace(self._file)
