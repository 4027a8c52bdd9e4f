"""`serve` and `join`: one service as its own process."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import InvalidInputError
from elastrain.base.rpc import tls
from elastrain.base.units import count_of
from elastrain_cluster.commands import security
from elastrain_cluster.commands.security import Insecure, TlsDir
from elastrain_cluster.flags import settings
from elastrain_cluster.flags.node import NodeFlags, takes_node_flags
from elastrain_cluster.flags.values import seconds_of, size_of
from elastrain_cluster.local.cluster import cluster_folder
from elastrain_kit.service_log import announce

if TYPE_CHECKING:
    from elastrain_kit.bus import Bus
    from elastrain_node_daemon.service import NodeOptions

serve = typer.Typer(help="Run one service as its own process.", no_args_is_help=True)

DEFAULT_PORT = 7410
INTERVAL = "2s"
_JOB_MANAGER = f"127.0.0.1:{DEFAULT_PORT}"
_MEM_CONTROLLER = f"127.0.0.1:{DEFAULT_PORT + 2}"

Listen = Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 picks a free one.")]
Nats = Annotated[
    str,
    typer.Option(
        metavar="URL", envvar="ELASTRAIN_NATS_URL", help="Without it, services act on timers alone."
    ),
]
JobManager = Annotated[str, typer.Option(metavar="HOST:PORT", envvar="ELASTRAIN_ADDRESS")]
Interval = Annotated[str, typer.Option(metavar="TIME", help="Act this often even if no event comes.")]
Prices = Annotated[
    list[str] | None,
    typer.Option(metavar="VMS.csv", help="Announce what leasing VMs for waiting jobs would cost."),
]
Provider = Annotated[
    str,
    typer.Option(metavar="FILE|local", help="The commands that launch, list and release leased VMs."),
]
Pack = Annotated[bool, typer.Option("--pack", help="Put shares on as few cards as can hold them.")]
JobsPerCard = Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The most that share a card.")]
Overhead = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Added to each share, for its process. Default: 1280MiB, on a slot 336MiB."
    ),
]


@serve.command("job-manager")
@settings.takes_settings
def job_manager(
    *,
    listen: Listen = _JOB_MANAGER,
    nats: Nats = "",
    tls_dir: TlsDir = None,
    insecure: Insecure = False,
    given: dict[str, str],
) -> None:
    """Keeps all state, under ELASTRAIN_HOME, and answers clients, nodes and workers."""
    from elastrain.base.rpc.wire import split_address
    from elastrain_job_manager.service import running

    folder, chosen = cluster_folder(), settings.read_settings(given)
    with tls.presenting(
        security.identity_of_job_manager(folder, split_address(listen)[0], tls_dir, insecure)
    ):
        _serve("job-manager", nats, lambda bus: running(folder, listen, bus, chosen))


@serve.command("gpu-expander")
def gpu_expander(
    listen: Listen = f"127.0.0.1:{DEFAULT_PORT + 1}",
    job_manager: JobManager = _JOB_MANAGER,
    mem_controller: Annotated[str, typer.Option(metavar="HOST:PORT")] = _MEM_CONTROLLER,
    nats: Nats = "",
    interval: Interval = INTERVAL,
    pack: Pack = False,
    jobs_per_card: JobsPerCard = 4,
    tls_dir: TlsDir = None,
    insecure: Insecure = False,
) -> None:
    """Decides how many workers each job gets, and where."""
    from elastrain_gpu_expander.service import running

    seconds = seconds_of("--interval", interval)
    with _as_service(listen, tls_dir, insecure) as token:
        _serve(
            "gpu-expander",
            nats,
            lambda bus: running(
                listen,
                job_manager,
                mem_controller,
                token,
                bus,
                seconds,
                pack=pack,
                jobs_per_card=jobs_per_card,
            ),
        )


@serve.command("mem-controller")
def mem_controller(
    listen: Listen = _MEM_CONTROLLER,
    job_manager: JobManager = _JOB_MANAGER,
    nats: Nats = "",
    interval: Interval = "30s",
    overhead: Overhead = None,
    tls_dir: TlsDir = None,
    insecure: Insecure = False,
) -> None:
    """Says what each device can offer, and what each worker needs."""
    from elastrain_mem_controller.service import running

    seconds, overhead_bytes = seconds_of("--interval", interval), size_of("--overhead", overhead)
    with _as_service(listen, tls_dir, insecure) as token:
        _serve(
            "mem-controller",
            nats,
            lambda bus: running(listen, job_manager, token, bus, seconds, overhead_bytes),
        )


@serve.command()
def planner(
    listen: Listen = f"127.0.0.1:{DEFAULT_PORT + 3}",
    job_manager: JobManager = _JOB_MANAGER,
    nats: Nats = "",
    interval: Interval = "30s",
    prices: Prices = None,
    provider: Provider = "",
    tls_dir: TlsDir = None,
    insecure: Insecure = False,
) -> None:
    """Plans cloud leases."""
    from elastrain_planner.service import running

    seconds = seconds_of("--interval", interval)
    with _as_service(listen, tls_dir, insecure) as token:
        _serve(
            "planner",
            nats,
            lambda bus: running(listen, job_manager, token, bus, seconds, prices or [], provider),
        )


@serve.command()
@takes_node_flags
def node(
    *,
    job_manager: JobManager = _JOB_MANAGER,
    node: NodeFlags,
    stop_workers: Annotated[
        bool,
        typer.Option(
            "--stop-workers", help="On SIGTERM, let jobs save and stop them. For a node in a container."
        ),
    ] = False,
) -> None:
    """Like `join`, but takes ELASTRAIN_JOIN_TOKEN, and waits for a job manager that is not up yet."""
    from dataclasses import replace

    _run_node(job_manager, _token("join"), replace(node.options(), stops_workers=stop_workers), float("inf"))


@takes_node_flags
def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", show_default=False)],
    token: Annotated[str, typer.Option(envvar="ELASTRAIN_JOIN_TOKEN", help="From `elastrain nodes token`.")],
    node: NodeFlags,
) -> None:
    """Make this machine a node. If the command stops, workers go on, and the next `join` finds them."""
    _move_to_environment("--token", "ELASTRAIN_JOIN_TOKEN", token)
    _run_node(address, token.strip(), node.options(), 10)


def _move_to_environment(flag: str, variable: str, secret: str) -> None:
    """Every account can read a command line. So this process starts anew, without the flag."""
    pairs = itertools.pairwise(["", *sys.orig_argv])
    kept = [word for before, word in pairs if flag not in (before, word.partition("=")[0])]
    if kept != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *kept[1:]], os.environ | {variable: secret})


def _run_node(address: str, token: str, options: "NodeOptions", patience_seconds: float) -> None:
    from elastrain.base.home import home
    from elastrain_cluster.local.lifetime import run_until_signalled
    from elastrain_node_daemon.service import running

    folder = home() / "nodes" / options.node_name
    run_until_signalled(
        running(folder, address, token, options, patience_seconds=patience_seconds, owns_workers=False),
        lambda node: announce(f"{node.id} joined {address} with {count_of(len(node.devices), 'device')}."),
    )


def _serve(name: str, nats_url: str, service: Callable[["Bus"], AbstractAsyncContextManager[str]]) -> None:
    from collections.abc import AsyncIterator
    from contextlib import asynccontextmanager

    from elastrain_cluster.local.lifetime import run_until_signalled
    from elastrain_kit.bus import open_bus

    @asynccontextmanager
    async def on_a_bus() -> AsyncIterator[str]:
        async with open_bus(nats_url) as bus, service(bus) as address:
            yield address

    run_until_signalled(on_a_bus(), lambda address: announce(f"The {name} listens on {address}."))


@contextmanager
def _as_service(listen: str, tls_dir: Path | None, insecure: bool) -> Iterator[str]:
    """Yields the service token."""
    from elastrain.base.rpc.wire import split_address

    token = _token("service")
    with tls.presenting(
        security.identity_of_service(cluster_folder(), split_address(listen)[0], tls_dir, insecure)
    ):
        if tls.authority_in(token) and not tls.identity():
            raise InvalidInputError(
                "The cluster uses TLS. Give --tls-dir, with the job manager's certificates."
            )
        yield tls.pinned(token, tls.own_authority())


def _token(kind: str) -> str:
    from elastrain_kit.cluster_tokens import find_token

    if token := find_token(cluster_folder(), kind):
        return token
    raise InvalidInputError(
        f"Set ELASTRAIN_{kind.upper()}_TOKEN. The job manager keeps it in cluster/{kind}-token under its "
        "ELASTRAIN_HOME, unless it was given one the same way."
    )
