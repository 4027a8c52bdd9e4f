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
from elastrain_cluster.flags.node import NodeFlags, takes_node_flags
from elastrain_cluster.flags.values import size_of
from elastrain_cluster.local.cluster import (
    LocalCluster,
    cluster_folder,
    record_path,
    reports_of_nodes,
    running_cluster,
    start_cluster,
)


@settings.takes_settings
@takes_node_flags
def up(
    *,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once jobs can be submitted.")
    ] = False,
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
    node: NodeFlags,
    nats: Annotated[bool, typer.Option(help="Start nats-server if it is installed.")] = True,
    pack: serve.Pack = False,
    jobs_per_card: serve.JobsPerCard = 4,
    overhead: serve.Overhead = None,
    prices: serve.Prices = None,
    provider: serve.Provider = "",
    tls_dir: security.TlsDir = None,
    insecure: security.Insecure = False,
    fallback_slots: Annotated[int | None, typer.Option(hidden=True)] = None,
    as_json: JsonFlag = False,
    given: dict[str, str],
) -> None:
    """Run a whole cluster on this machine: on its GPUs, or else on CPU slots."""
    from dataclasses import replace

    hidden = [tls_dir] if tls_dir else []
    hidden += [Path(provider)] if provider not in ("", "local") else []  # its commands run as this account
    node_options = replace(node.options(hidden), fallback_slots=fallback_slots)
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
            "port": port,
            "jobs-per-card": jobs_per_card,
            "overhead": overhead,
            "provider": _absolute(provider) if provider not in ("", "local") else provider,
            "tls-dir": tls_dir and tls_dir.absolute(),
        }
        words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        words += [f"--prices={_absolute(source)}" for source in prices or []]
        words += node.words()
        switches = {"--pack": pack, "--insecure": insecure, "--no-nats": not nats}
        words += [word for word, is_set in switches.items() if is_set]
        # Not as flags: a URL can hold a password, and any account can read a command line.
        os.environ.update({settings.variable_of(flag): text for flag, text in given.items()})
        return announce(start_cluster(home.home(), words, outlives_us=True)[1])
    from elastrain_cluster.local.embedded import ServiceOptions, embedded_cluster
    from elastrain_cluster.local.lifetime import run_until_signalled
    from elastrain_cluster.local.shutdown import objection_to_stopping

    overhead_bytes = size_of("--overhead", overhead)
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
            embedded_cluster(host, port, node_options, nats, options), announce, objection_to_stopping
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
