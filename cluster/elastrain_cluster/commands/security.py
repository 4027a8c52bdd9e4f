"""`certificates`, and whether a server that a command starts uses TLS."""

import os
from pathlib import Path
from typing import Annotated

import typer

from elastrain import InvalidInputError
from elastrain.base.rpc import tls
from elastrain.base.rpc.tls import is_loopback
from elastrain.cli.output import say
from elastrain_kit.restore_mark import refuse_if_half_restored

TlsDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", envvar="ELASTRAIN_TLS_DIR", help="Use TLS, with the certificates in here."),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", envvar="ELASTRAIN_INSECURE", help="Listen beyond loopback without TLS.")
]


def certificates(
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or address that browsers use. Can be repeated."),
    ] = None,
    for_services: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Also write what services on other machines need, into this folder."
        ),
    ] = None,
) -> None:
    """Make a cluster's certificate authority and its servers' certificate. What exists is kept."""
    from elastrain_kit.certificates import AUTHORITY_KEY_FILE, ensure_certificates, issue_for_services

    ensure_certificates(folder, host or []).read(AUTHORITY_KEY_FILE)
    say(f"The job manager's certificates are in {folder}. Nodes need none.")
    if for_services:
        issue_for_services(folder, for_services)
        say(f"Those of the other services are in {for_services}.")


def identity_of_job_manager(
    folder: Path, host: str, tls_dir: Path | None, insecure: bool
) -> tls.Identity | None:
    """TLS beyond loopback, and wherever it has been used before, since tokens then insist on it."""
    if insecure and tls_dir:
        raise InvalidInputError("--insecure does not go with --tls-dir.")
    refuse_if_half_restored(folder)
    place = (tls_dir or folder / "tls").absolute()
    if insecure or (is_loopback(host) and not tls_dir and not place.exists()):
        return None
    from elastrain_kit.certificates import ensure_certificates, own_hosts

    if not place.exists() and (folder / "signing-key").exists():
        say(
            "This cluster had no TLS, and gets it. Users and nodes must add its authority to their tokens: "
            'see "Turn TLS on" in docs/cluster/back-up.md. --insecure keeps plain text.'
        )
    is_read_only = place.exists() and not os.access(place, os.W_OK)
    return ensure_certificates(
        place, own_hosts(host), folder.absolute() / "renewed" if is_read_only else None
    )


def identity_of_service(folder: Path, host: str, tls_dir: Path | None, insecure: bool) -> tls.Identity | None:
    if tls_dir or ((folder / "tls").exists() and not insecure):
        return _renewing(tls_dir or folder / "tls")
    if not (insecure or is_loopback(host)):
        raise InvalidInputError(
            f"--listen: {host} is beyond loopback. Give --tls-dir, with the job manager's certificates, "
            "or --insecure."
        )
    return None


def _renewing(place: Path) -> tls.Identity:
    """It never makes an authority, which would not be the job manager's."""
    from elastrain_kit.certificates import ensure_certificates

    can_renew = (place / tls.AUTHORITY_FILE).exists() and os.access(place, os.W_OK)
    return ensure_certificates(place, []) if can_renew else tls.Identity(place)
