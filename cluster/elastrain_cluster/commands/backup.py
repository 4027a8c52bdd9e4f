"""`backup` and `restore`, which run on the job manager's machine."""

import bz2
import contextlib
import datetime
import errno
import gzip
import lzma
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from elastrain import ConflictError, ElastrainError, InvalidInputError
from elastrain.base.units import count_of
from elastrain.cli.output import say
from elastrain_cluster.commands.security import TlsDir
from elastrain_cluster.local.cluster import cluster_folder

if TYPE_CHECKING:
    from elastrain_job_manager.backup.restore import Restored

Database = Annotated[
    str,
    typer.Option(metavar="URL", envvar="ELASTRAIN_DATABASE_URL", help="postgresql://... Default: SQLite."),
]

_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), lambda file: gzip.GzipFile("", "wb", 6, file)),
    **dict.fromkeys((".bz2", ".tbz2"), lambda file: bz2.BZ2File(file, "wb")),
    **dict.fromkeys((".xz", ".txz"), lambda file: lzma.LZMAFile(file, "wb", preset=1)),  # noqa: SIM115
}
_OTHER_COMPRESSIONS = (".zip", ".zst", ".tzst", ".7z", ".lz4")


def backup(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A .tar, .tar.gz, .tar.bz2 or .tar.xz; - is stdout.", show_default=False
        ),
    ],
    database: Database = "",
    tls_dir: TlsDir = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace FILE, once the new one is whole.")
    ] = False,
) -> None:
    """Write the cluster's state to a file, with its secrets sealed. Run it beside the job manager."""
    from elastrain_job_manager.backup.create import back_up
    from elastrain_job_manager.store.secrets_key import key_place

    if (suffix := file.suffix.lower()) in _OTHER_COMPRESSIONS:
        raise InvalidInputError(f"A backup cannot be a {suffix}. Name a .tar, .tar.gz, .tar.bz2 or .tar.xz.")
    is_stdout = str(file) == "-"
    with (
        _full_disk_named("the output" if is_stdout else file.absolute()),
        _stdout() if is_stdout else _new_file(file, replace) as plain,
        _COMPRESSORS.get(suffix, contextlib.nullcontext)(plain) as output,
    ):
        summary = back_up(cluster_folder(), database, tls_dir, output)
    for name in summary.missing_files:
        say(f"warning: a checkpoint needs {name}, which the job manager does not have.")
    say(f"Backed up {count_of(summary.jobs, 'job')}.")
    say(f"Its secrets and tokens need the key in {key_place(cluster_folder())}. Keep a copy, somewhere else.")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="- is stdin.", show_default=False)],
    database: Database = "",
    tls_dir: TlsDir = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A copy of the cluster's secrets-key, if this machine lacks it."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Set aside the state that is there, but keep its revocations.")
    ] = False,
) -> None:
    """Make a backup the cluster's state. Stop the job manager first; nodes can go on."""
    from elastrain_job_manager.backup.restore import restore as restore_from
    from elastrain_job_manager.store.secrets_key import read_keys

    keys, folder = read_keys(key) if key else [], cluster_folder()
    try:
        source = sys.stdin.buffer if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {file}: {error.strerror}.") from None
    with source, _full_disk_named(folder):
        restored = restore_from(source, folder, database, replacing=replace, tls_folder=tls_dir, keys=keys)
    moment = datetime.datetime.fromtimestamp(restored.made_at, datetime.UTC)
    say(f"Restored {count_of(restored.jobs, 'job')}, as of {moment:%Y-%m-%d %H:%M:%S} UTC.")
    if restored.set_aside:
        say(f"The earlier state is kept in {' and '.join(restored.set_aside)}.")
    if not restored.knows_revocations:
        say("No later state is here. Revoke again whoever was revoked since, and cancel jobs that have run.")
    if restored.jobs_held_back:
        say(f"Paused, since they ran or were cancelled after the backup: {_listed(restored.jobs_held_back)}.")
    if restored.credentials_without_key or restored.jobs_without_key:
        _tell_of_the_missing_key(restored)


def _tell_of_the_missing_key(restored: "Restored") -> None:
    say("warning: this machine lacks the secrets key that the backup was sealed with.")
    if names := restored.credentials_without_key:
        say(f"  Not restored: {', '.join(names)}. The cluster keeps its present ones, or makes new ones.")
    if ids := restored.jobs_without_key:
        say(f"  Jobs that will be paused, since their secrets cannot be read: {_listed(ids)}.")
    say("  With the old cluster's file secrets-key, restore again with --replace --key FILE.")


def _listed(ids: list[int]) -> str:
    return ", ".join(map(str, ids[:20])) + (f" and {len(ids) - 20} more" if len(ids) > 20 else "")


@contextlib.contextmanager
def _full_disk_named(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ElastrainError(
            f"The disk that holds {error.filename or place} is full. Make room there, and try again."
        ) from None


@contextlib.contextmanager
def _stdout() -> Iterator[IO[bytes]]:
    if sys.stdout.isatty():
        raise InvalidInputError("A backup is not text. Name a file, or redirect the output.")
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        mode = os.fstat(output.fileno()).st_mode
        if (is_file := stat.S_ISREG(mode)) and mode & 0o077:
            try:
                os.fchmod(output.fileno(), 0o600)
            except PermissionError:  # under `sudo -u`, the file is the caller's
                raise InvalidInputError("Others could read that file. Run `umask 077` first.") from None
        yield output
        output.flush()
        if is_file:
            os.fsync(output.fileno())


@contextlib.contextmanager
def _new_file(file: Path, replace: bool) -> Iterator[IO[bytes]]:
    """The file gets its name only once it is whole, and only its owner can read it."""
    from elastrain_job_manager.backup.partial_files import partial_file

    if file.exists() and not file.is_file():
        raise InvalidInputError(f"{file} is not a plain file. Name one, or - for stdout.")
    if file.exists() and not replace:
        raise ConflictError(f"{file} exists. Choose another name, or give --replace.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise InvalidInputError(f"Cannot write {file}: {file.parent} is not a folder that you may write to.")
    with partial_file(file.parent) as partial:
        with partial.open("wb") as output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        partial.replace(file)
