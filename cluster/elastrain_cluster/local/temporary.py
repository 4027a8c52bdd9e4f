"""The cluster that `run` starts for one job, where none is configured."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from elastrain.base import home, job_spec
from elastrain.cli.output import say
from elastrain.sdk.client import Client
from elastrain.v1.job_pb2 import JobSpec
from elastrain_cluster.commands.up import running_cluster, start_cluster

_UNSAVED = "unsaved"


class TemporaryCluster:
    """`elastrain up` in a folder of its own. Start it from the main thread, with which it ends."""

    def __init__(self, folder: Path, spec: JobSpec) -> None:
        self._folder = folder
        # Its one user's job runs as it would in their shell.
        self._flags = ["--port=0", "--no-isolate-users", "--inherit-env=*", *_room_for(spec)]
        self._start()

    def client(self) -> Client:
        client = Client(self._address, (self._folder / "cluster/admin-token").read_text().strip())
        client._restart_seconds = 5  # nothing but this command would start it again
        return client

    def mark_unsaved(self) -> None:
        """From now on the folder may hold the only copy of some work, and outlasts any way out."""
        (self._folder / _UNSAVED).touch()

    def mark_saved(self) -> None:
        (self._folder / _UNSAVED).unlink()

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _start(self) -> None:
        self._process, cluster = start_cluster(self._folder, self._flags, outlives_us=False)
        self._address = cluster.address


@contextlib.contextmanager
def temporary_cluster(spec: JobSpec) -> Iterator[TemporaryCluster]:
    for mark in home.home().glob(f"temporary-*/{_UNSAVED}"):
        if not running_cluster(mark.parent / "cluster"):
            say(f"An earlier `run` could not save its job's files. {_way_to_reach(mark.parent)}")
    folder = Path(tempfile.mkdtemp(prefix="temporary-", dir=home.private_folder(home.home())))
    try:
        cluster = TemporaryCluster(folder, spec)
        try:
            yield cluster
        finally:
            cluster.stop()
    finally:
        if (folder / _UNSAVED).exists():
            say(f"The job's files are not saved yet. {_way_to_reach(folder)}")
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _way_to_reach(folder: Path) -> str:
    return (
        f"They are kept in {folder}. With ELASTRAIN_HOME set to that, run `elastrain up --detach`, "
        "`elastrain outputs 1 DIR` and `elastrain down`, and then delete it."
    )


def _room_for(spec: JobSpec) -> list[str]:
    """Flags for `up`, so that the job's minimum fits on a machine without GPUs."""
    cores = len(os.sched_getaffinity(0))
    slots = max(cores, spec.min_workers * spec.gpus)
    cpus = spec.max_workers * job_spec.cpus_of_worker(spec) + spec.min_data_workers
    return [f"--fallback-slots={slots}", f"--cpus={max(cores + slots, cpus)}"]
