"""The cluster that `up` runs on this machine: where it keeps its state, and how to find or start it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elastrain import ElastrainError, InvalidInputError
from elastrain.base import home
from elastrain.base.rpc import tls
from elastrain_cluster.local.lifetime import ends_with_parent
from elastrain_kit.folder_lock import holder_pid
from elastrain_node_daemon.report import Report, read_report


class LocalCluster(NamedTuple):
    pid: int
    address: str
    services: dict[str, str]
    devices: list[str]
    uses_nats: bool
    dashboard_url: str
    node: str = "local"
    nats_url: str | None = None
    nats_token_file: str | None = None


def cluster_folder() -> Path:
    return home.home() / "cluster"


def record_path(folder: Path | None = None) -> Path:
    return (folder or cluster_folder()) / "up" / "cluster.json"


def running_cluster(folder: Path | None = None) -> LocalCluster | None:
    """None until it takes jobs."""
    path = record_path(folder)
    record = json.loads(path.read_bytes()) if path.exists() else None
    return LocalCluster(**record) if record and record["pid"] == holder_pid(path.parent) else None


def reports_of_nodes() -> list[Report]:
    """Of the daemons that run in this home."""
    folders = filter(holder_pid, [cluster_folder() / "node", *sorted(home.home().glob("nodes/*"))])
    return list(filter(None, map(read_report, folders)))


@contextlib.contextmanager
def logged_in_locally(address: str, admin_token: str) -> Iterator[None]:
    """A login to another cluster is set aside meanwhile, since its token may exist nowhere else."""
    login, aside = home.home() / "login.json", home.home() / "login.before-up.json"
    before = home.saved_login()
    if (
        before
        and tls.secret_of(before.token) != tls.secret_of(admin_token)
        and before.address != address
        and not aside.exists()
    ):
        login.replace(aside)
    home.save_login(home.Login(address, admin_token))
    try:
        yield
    finally:
        if (now := home.saved_login()) is None or now.address == address:
            login.unlink(missing_ok=True)
            if aside.exists():
                aside.replace(login)


def start_cluster(
    its_home: Path, flags: Sequence[str], *, outlives_us: bool
) -> tuple[subprocess.Popen[bytes], LocalCluster]:
    folder = home.private_folder(home.private_folder(its_home) / "cluster")
    env = {
        name: value for name, value in os.environ.items() if outlives_us or not name.startswith("ELASTRAIN_")
    }
    with (folder / "cluster.log").open("ab") as log:
        start_of_log = log.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "elastrain", "up", *flags],
            env=env | {"ELASTRAIN_HOME": str(its_home)},
            cwd=its_home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=None if outlives_us else ends_with_parent(),
        )
    while process.poll() is None:
        if (cluster := running_cluster(folder)) and cluster.pid == process.pid:
            return process, cluster
        time.sleep(0.02)
    last_lines = (
        (folder / "cluster.log").read_bytes()[start_of_log:].decode(errors="replace").strip().splitlines()
    )
    cause = last_lines[-1].removeprefix("error: ") if last_lines else f"It exited with {process.returncode}."
    raise (InvalidInputError if process.returncode == 2 else ElastrainError)(
        f"The cluster did not start. {cause}"
    )
