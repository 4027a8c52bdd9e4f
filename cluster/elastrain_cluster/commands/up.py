"""`up` and `down`: a whole cluster on this machine."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from elastrain.base import home
from elastrain.base.errors import ConflictError, ElastrainError, InvalidInputError
from elastrain.base.rpc import tls
from elastrain.base.units import count_of
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain_cluster.commands import security, serve
from elastrain_cluster.flags import settings
from elastrain_cluster.flags.isolation import Hide, InheritEnv, IsolateUsers, Share, absolute

if TYPE_CHECKING:
    from subprocess import Popen


class LocalCluster(NamedTuple):
    pid: int
    address: str
    services: dict[str, str]
    devices: list[str]
    uses_nats: bool
    dashboard_url: str
    node: str = "local"


def record_path(folder: Path | None = None) -> Path:
    return (folder or serve.cluster_folder()) / "up" / "cluster.json"


def running_cluster(folder: Path | None = None) -> LocalCluster | None:
    """None until it takes jobs."""
    from elastrain_kit.folder_lock import holder_pid

    path = record_path(folder)
    record = json.loads(path.read_bytes()) if path.exists() else None
    return LocalCluster(**record) if record and record["pid"] == holder_pid(path.parent) else None


@settings.takes_settings
def up(
    given: dict[str, str],
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once jobs can be submitted.")
    ] = False,
    slots: serve.Slots = None,
    slot_memory: serve.SlotMemory = None,
    cpus: serve.Cpus = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="P", help="0 picks a free one.")
    ] = serve.DEFAULT_PORT,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="This machine's address, if others are to connect. It turns TLS on."
        ),
    ] = "127.0.0.1",
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="This node's name.")] = "local",
    grace: serve.Grace = serve.GRACE,
    nats: Annotated[bool, typer.Option(help="Start nats-server if it is installed.")] = True,
    memory: serve.HostMemory = None,
    pack: serve.Pack = False,
    jobs_per_card: serve.JobsPerCard = 4,
    overhead: serve.Overhead = None,
    prices: serve.Prices = None,
    provider: serve.Provider = "",
    tls_dir: security.TlsDir = None,
    insecure: security.Insecure = False,
    isolate_users: IsolateUsers = None,
    inherit_env: InheritEnv = None,
    share: Share = None,
    hide: Hide = None,
    fallback_slots: Annotated[int | None, typer.Option(hidden=True)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a whole cluster on this machine: on its GPUs, or else on CPU slots."""
    from dataclasses import replace

    hidden = [*(hide or []), *([tls_dir] if tls_dir else [])]
    hidden += [Path(provider)] if provider not in ("", "local") else []  # its commands run as this account
    node = replace(
        serve.node_options(
            name, host, slots, slot_memory, cpus, grace, memory, isolate_users, inherit_env, share, hidden
        ),
        fallback_slots=fallback_slots,
    )
    if host in ("0.0.0.0", "::"):
        raise InvalidInputError(
            f"--host: other machines cannot connect to {host}. Give this machine's address."
        )
    if cluster := running_cluster():
        raise ConflictError(
            f"A cluster is already running here, at {cluster.address}. `elastrain down` stops it."
        )

    def announce(cluster: LocalCluster) -> None:
        say(f"The cluster is up at {cluster.address}, with {count_of(len(cluster.devices), 'device')}.")
        say(f"Its dashboard is at {cluster.dashboard_url}")
        if detach:  # its log has them too, but nobody reads that
            for report in serve.reports_of_nodes():
                for warning in report.warnings if report.node == cluster.node else []:
                    say(f"warning: {warning}")
        if as_json:
            print_json(cluster._asdict())

    if detach:
        flags = {
            "slots": slots,
            "slot-memory": slot_memory,
            "cpus": cpus,
            "port": port,
            "host": host,
            "name": name,
            "grace": grace,
            "memory": memory,
            "jobs-per-card": jobs_per_card,
            "overhead": overhead,
            "provider": _absolute(provider) if provider not in ("", "local") else provider,
            "tls-dir": tls_dir and tls_dir.absolute(),
        }
        words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        words += [f"--prices={_absolute(source)}" for source in prices or []]
        words += [f"--inherit-env={pattern}" for pattern in node.inherit_env]
        words += [f"--share={path}" for path in absolute(share)] + [
            f"--hide={path}" for path in absolute(hide)
        ]
        switches = {
            "--pack": pack,
            "--insecure": insecure,
            "--no-nats": not nats,
            "--isolate-users": isolate_users is True,
            "--no-isolate-users": isolate_users is False,
        }
        words += [word for word, is_set in switches.items() if is_set]
        # Not as flags: a URL can hold a password, and any account can read a command line.
        os.environ.update({settings.variable_of(flag): text for flag, text in given.items()})
        return announce(start_cluster(home.home(), words, outlives_us=True)[1])
    from elastrain_cluster.local.embedded import ServiceOptions, embedded_cluster
    from elastrain_cluster.local.lifetime import run_until_signalled
    from elastrain_cluster.local.shutdown import objection_to_stopping

    overhead_bytes = serve.size_of("--overhead", overhead)
    options = ServiceOptions(
        settings.read_settings(given), pack, jobs_per_card, overhead_bytes, prices or [], provider
    )
    with tls.presenting(security.identity_of_job_manager(serve.cluster_folder(), host, tls_dir, insecure)):
        return run_until_signalled(
            embedded_cluster(host, port, node, nats, options), announce, objection_to_stopping
        )


def _absolute(source: str) -> str:
    """A detached cluster has another working directory."""
    return source if "://" in source else os.path.abspath(source)


def down(
    force: Annotated[
        bool, typer.Option("--force", help="Also if that loses work, or cancels a lease plan.")
    ] = False,
) -> None:
    """Stop the cluster on this machine. Jobs that can resume are saved, and go on after the next `up`."""
    import psutil

    from elastrain_cluster.local.shutdown import prepare_to_stop
    from elastrain_kit.folder_lock import holder_pid

    pid = holder_pid(record_path().parent)
    if pid is None:
        return say("No cluster is running here.")
    if cluster := running_cluster():
        prepare_to_stop(cluster, force=force)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.terminate()
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
    return say("The cluster is down.")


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


@contextlib.contextmanager
def temporary_cluster(flags: Sequence[str]) -> Iterator[home.Login]:
    """`elastrain up` in a folder of its own. Enter it before any thread is started."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="temporary-", dir=home.private_folder(home.home())) as folder:
        # All of its jobs are the caller's own.
        flags = ["--port=0", "--no-isolate-users", "--inherit-env=*", *flags]
        process, cluster = start_cluster(Path(folder), flags, outlives_us=False)
        try:
            yield home.Login(cluster.address, Path(folder, "cluster", "admin-token").read_text().strip())
        finally:
            process.terminate()
            process.wait()


def start_cluster(
    its_home: Path, flags: Sequence[str], *, outlives_us: bool
) -> "tuple[Popen[bytes], LocalCluster]":
    import subprocess

    from elastrain_cluster.local.lifetime import ends_with_parent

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
