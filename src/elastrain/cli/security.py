"""`certificates`, and whether a server that a command starts uses TLS."""

import ipaddress
from pathlib import Path
from typing import Annotated

import typer

from elastrain import tls
from elastrain.cli.output import say
from elastrain.errors import InvalidInputError

TlsDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", envvar="ELASTRAIN_TLS_DIR", help="Use TLS, with the certificates in here."),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", envvar="ELASTRAIN_INSECURE", help="Listen beyond loopback without TLS.")
]

_PLAIN_TEXT_MARK = "plain-text"


def certificates(
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or address that browsers use. Can be repeated."),
    ] = None,
) -> None:
    """Make a cluster's certificate authority and its servers' certificate. What exists is kept."""
    from elastrain.certificates import AUTHORITY_KEY_FILE, ensure_certificates

    ensure_certificates(folder, host or []).read(AUTHORITY_KEY_FILE)
    say(f"The certificates are in {folder}. Servers need all but {AUTHORITY_KEY_FILE}, and nodes need none.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def identity_of_job_manager(
    folder: Path, host: str, tls_dir: Path | None, insecure: bool
) -> tls.Identity | None:
    """TLS beyond loopback, and wherever it has been used before, since tokens then insist on it."""
    if insecure and tls_dir:
        raise InvalidInputError("--insecure does not go with --tls-dir.")
    if tls_dir is None and not insecure and not (folder / "tls").exists():
        if is_loopback(host):
            return None
        if insecure := _predates_tls(folder):
            say("warning: this cluster was made without TLS. docs/operations.md says how to turn it on.")
    if insecure:
        return None
    from elastrain.certificates import ensure_certificates, own_hosts

    return ensure_certificates((tls_dir or folder / "tls").absolute(), own_hosts(host))


def identity_of_service(folder: Path, host: str, tls_dir: Path | None, insecure: bool) -> tls.Identity | None:
    if tls_dir or ((folder / "tls").exists() and not insecure):
        return tls.Identity(tls_dir or folder / "tls")
    if not (insecure or is_loopback(host) or _predates_tls(folder)):
        raise InvalidInputError(
            f"--listen: {host} is beyond loopback. Give --tls-dir, with the job manager's certificates, "
            "or --insecure."
        )
    return None


def _predates_tls(folder: Path) -> bool:
    """Its users and nodes hold tokens that know no authority. An upgrade must not lock them out."""
    import contextlib
    import sqlite3

    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{(folder / 'elastrain.db').as_uri()}?mode=ro", uri=True)) as db,
    ):
        if db.execute("SELECT version_num FROM alembic_version").fetchone() == ("0001",):
            (folder / _PLAIN_TEXT_MARK).touch()
    return (folder / _PLAIN_TEXT_MARK).exists()
