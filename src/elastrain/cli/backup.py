"""`backup` and `restore`, which run on the job manager's machine."""

import contextlib
import datetime
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from elastrain.cli.output import say
from elastrain.cli.security import TlsDir
from elastrain.cli.serve import cluster_folder
from elastrain.errors import ConflictError, InvalidInputError
from elastrain.units import count_of

Database = Annotated[
    str,
    typer.Option(metavar="URL", envvar="ELASTRAIN_DATABASE_URL", help="postgresql://... Default: SQLite."),
]


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="- is stdout.", show_default=False)],
    database: Database = "",
    tls_dir: TlsDir = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace FILE, once the new one is whole.")
    ] = False,
) -> None:
    """Write the cluster's state, secrets included, to a file. Run it beside the job manager."""
    from elastrain_job_manager.backup import back_up

    with _output(file, replace) as output:
        summary = back_up(cluster_folder(), database, tls_dir, output)
    for name in summary.missing_files:
        say(f"warning: a checkpoint needs {name}, which the job manager does not have.")
    say(f"Backed up {count_of(summary.jobs, 'job')}.")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="- is stdin.", show_default=False)],
    database: Database = "",
    replace: Annotated[bool, typer.Option("--replace", help="Set aside the state that is there.")] = False,
) -> None:
    """Make a backup the cluster's state. Stop the job manager first; nodes can go on."""
    from elastrain_job_manager import backup_restore

    try:
        source = sys.stdin.buffer if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {file}: {error.strerror}.") from None
    with source:
        restored = backup_restore.restore(source, cluster_folder(), database, replacing=replace)
    moment = datetime.datetime.fromtimestamp(restored.made_at, datetime.UTC)
    say(f"Restored {count_of(restored.jobs, 'job')}, as of {moment:%Y-%m-%d %H:%M:%S} UTC.")
    if restored.set_aside:
        say(f"The earlier state is kept in {' and '.join(restored.set_aside)}.")


@contextlib.contextmanager
def _output(file: Path, replace: bool) -> Iterator[IO[bytes]]:
    """The file gets its name only once it is whole, and only its owner can read it."""
    if str(file) == "-":
        if sys.stdout.isatty():
            raise InvalidInputError("A backup is not text. Name a file, or redirect the output.")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if file.exists() and not file.is_file():
        raise InvalidInputError(f"{file} is not a plain file. Name one, or - for stdout.")
    if file.exists() and not replace:
        raise ConflictError(f"{file} exists. Choose another name, or give --replace.")
    try:
        descriptor, draft = tempfile.mkstemp(prefix=".backup-", dir=file.parent)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {file}: {error.strerror}.") from None
    try:
        with open(descriptor, "wb") as output:
            yield output
            output.flush()
            os.fsync(descriptor)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)
