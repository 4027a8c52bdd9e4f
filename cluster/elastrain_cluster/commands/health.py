"""`health`: what a container's health check runs. It needs no token."""

import time
from typing import Annotated

import typer

from elastrain import InvalidInputError, UnavailableError
from elastrain.base.rpc import tls
from elastrain.base.units import format_duration
from elastrain_cluster.commands.security import TlsDir

_TIMEOUT_SECONDS = 5.0
_NODE_SILENCE_SECONDS = 30.0


def health(
    address: Annotated[
        str | None, typer.Argument(metavar="[HOST:PORT]", help="A service.", show_default=False)
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Instead, the daemon of this name on this machine.")
    ] = None,
    tls_dir: TlsDir = None,
) -> None:
    """Exit with 0 if a service answers, or if a node daemon runs and hears from its job manager."""
    if node and not address:
        _check_node(node)
    elif address and not node:
        _check_service(address, tls.Identity(tls_dir).read(tls.AUTHORITY_FILE) if tls_dir else None)
    else:
        raise InvalidInputError("Give either a service's HOST:PORT or --node NAME.")
    print("ok")


def _check_service(address: str, authority: bytes | None) -> None:
    from elastrain.base.home import home
    from elastrain_cluster.checks.probe import require_serving

    own = home() / "cluster" / "tls" / tls.AUTHORITY_FILE
    require_serving(address, authority or (own.read_bytes() if own.exists() else None), _TIMEOUT_SECONDS)


def _check_node(name: str) -> None:
    """The daemon touches a file whenever the job manager answers it."""
    from elastrain.base.home import home
    from elastrain_kit.folder_lock import holder_pid

    folder = home() / "nodes" / name
    if holder_pid(folder) is None:
        raise UnavailableError(f"No node daemon runs in {folder}.")
    if not (folder / "heard").exists():
        raise UnavailableError(f"{name} has not heard from its job manager yet.")
    if (silence := time.time() - (folder / "heard").stat().st_mtime) > _NODE_SILENCE_SECONDS:
        raise UnavailableError(f"{name} has not heard from its job manager for {format_duration(silence)}.")
