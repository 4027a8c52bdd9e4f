"""Clusters that last as long as one command: for `run` where none is configured, the demo and trials."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastrain import Client
from elastrain.base import home, job_spec
from elastrain.cli.output import say
from elastrain.v1.job_pb2 import JobSpec
from elastrain_cluster.local.cluster import running_cluster, start_cluster

_UNSAVED = "unsaved"


class TemporaryCluster:
    """`elastrain up` in a folder of its own. Start it from the main thread, with which it ends."""

    def __init__(self, folder: Path, flags: Sequence[str]) -> None:
        self._folder = folder
        # Its jobs are all the caller's own, and run as they would in their shell.
        # But only a view of their own can make a mount read-only.
        has_mounts = any(flag.startswith("--allow-mount") for flag in flags)
        self._flags = ["--port=0", *["--no-isolate-users"] * (not has_mounts), "--inherit-env=*", *flags]
        self._start()

    def client(self) -> Client:
        return Client(*self.login, retry_seconds=5, on_remark=say)  # only this command could start it again

    @property
    def login(self) -> home.Login:
        return home.Login(self._address, (self._folder / "cluster/admin-token").read_text().strip())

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
def temporary_cluster(flags: Sequence[str]) -> Iterator[TemporaryCluster]:
    for mark in home.home().glob(f"temporary-*/{_UNSAVED}"):
        if not running_cluster(mark.parent / "cluster"):
            say(f"An earlier `run` could not save its job's files. {_way_to_reach(mark.parent)}")
    folder = Path(tempfile.mkdtemp(prefix="temporary-", dir=home.private_folder(home.home())))
    try:
        cluster = TemporaryCluster(folder, flags)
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


def cluster_for_one_job(spec: JobSpec) -> contextlib.AbstractContextManager[TemporaryCluster]:
    """The job's minimum fits on it, even on a machine without GPUs."""
    cores = len(os.sched_getaffinity(0))
    slots = max(cores, spec.min_workers * spec.gpus)
    cpus = spec.max_workers * job_spec.cpus_of_worker(spec) + spec.min_data_workers
    mounts = [f"--allow-mount={mount}" for mount in spec.mounts]
    return temporary_cluster([f"--fallback-slots={slots}", f"--cpus={max(cores + slots, cpus)}", *mounts])
