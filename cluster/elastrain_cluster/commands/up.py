"""`up` and `down`: a whole cluster on this machine."""

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from elastrain import ConflictError, InvalidInputError
from elastrain.base import home
from elastrain.base.rpc import tls
from elastrain.base.units import count_of, parse_duration
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain_cluster.commands import security, serve
from elastrain_cluster.flags import settings
from elastrain_cluster.flags.isolation import (
    AllowMount,
    Containers,
    Hide,
    InheritEnv,
    IsolateUsers,
    Share,
    absolute,
)
from elastrain_cluster.local.cluster import (
    LocalCluster,
    cluster_folder,
    record_path,
    reports_of_nodes,
    running_cluster,
    start_cluster,
)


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
    containers: Containers = None,
    allow_mount: AllowMount = None,
    trusted_network: serve.TrustedNetwork = False,
    fallback_slots: Annotated[int | None, typer.Option(hidden=True)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a whole cluster on this machine: on its GPUs, or else on CPU slots."""
    from dataclasses import replace

    hidden = [*(hide or []), *([tls_dir] if tls_dir else [])]
    hidden += [Path(provider)] if provider not in ("", "local") else []  # its commands run as this account
    node = replace(
        serve.node_options(
            name,
            host,
            slots,
            slot_memory,
            cpus,
            grace,
            memory,
            isolate_users,
            inherit_env,
            share,
            hidden,
            trusted_network,
            containers,
            allow_mount,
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
            for report in reports_of_nodes():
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
            "containers": containers,
            "provider": _absolute(provider) if provider not in ("", "local") else provider,
            "tls-dir": tls_dir and tls_dir.absolute(),
        }
        words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        words += [f"--prices={_absolute(source)}" for source in prices or []]
        words += [f"--allow-mount={mount}" for mount in node.mounts]
        words += [f"--inherit-env={pattern}" for pattern in node.inherit_env]
        words += [f"--share={path}" for path in absolute(share)] + [
            f"--hide={path}" for path in absolute(hide)
        ]
        switches = {
            "--pack": pack,
            "--trusted-network": trusted_network,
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
        settings.read_settings(given),
        parse_duration(serve.INTERVAL),
        pack,
        jobs_per_card,
        overhead_bytes,
        prices or [],
        provider,
    )
    with tls.presenting(security.identity_of_job_manager(cluster_folder(), host, tls_dir, insecure)):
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
