"""Writes one moment of a job manager's state into an archive, while that job manager goes on."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import sqlalchemy as sa

from elastrain.base.errors import ElastrainError, NotFoundError
from elastrain_job_manager.backup.archive import (
    DATABASE,
    FILES,
    SIGNING_KEY,
    ArchiveWriter,
    fingerprint,
    is_credential,
    is_state,
)
from elastrain_job_manager.backup.partial_files import scratch_folder
from elastrain_job_manager.domain.records import ENDED
from elastrain_job_manager.store import engines, sealing
from elastrain_job_manager.store.schema import checkpoints, jobs
from elastrain_job_manager.store.secrets_key import Keyring, keyring_of
from elastrain_kit.restore_mark import refuse_if_half_restored

_OPEN_AT_ONCE = 500
_ROWS_AT_ONCE = 1000
_TRIES = 20

Row = dict[str, Any]


class Summary(NamedTuple):
    jobs: int
    missing_files: list[str]
    """Of checkpoints. The job manager lacks them too."""


def back_up(folder: Path, database_url: str, tls_folder: Path | None, output: IO[bytes]) -> Summary:
    """It changes none of the state, so a newer release can back up what an older one runs."""
    refuse_if_half_restored(folder)
    if not (folder / SIGNING_KEY).exists():
        raise NotFoundError(f"No job manager keeps its state in {folder}. Set ELASTRAIN_HOME as it does.")
    if not database_url and not (folder / DATABASE).exists():
        raise NotFoundError(
            f"There is no {folder / DATABASE}. If the cluster uses PostgreSQL, give --database."
        )
    keyring, archive = keyring_of(folder), ArchiveWriter(output, fingerprint(folder / SIGNING_KEY))
    with (
        scratch_folder() as scratch,
        engines.using(engines.reading_engine(database_url or folder / DATABASE)) as source,
    ):
        copy_path = scratch / DATABASE
        with engines.using(engines.reading_engine(copy_path)) as copy:
            job_ids, missing = _take_a_moment(source, copy, folder, archive, keyring)
            for name, path in _files(folder, tls_folder or folder / "tls", job_ids):
                if is_state(name) and name not in archive:
                    with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
                        if is_credential(name):
                            archive.add_sealed(name, keyring.seal(file.read()))
                        else:
                            archive.add(name, file)
            _note_what_expired_meanwhile(source, copy)
        with copy_path.open("rb") as file:
            archive.add(DATABASE, file)
    archive.finish()
    return Summary(len(job_ids), missing)


def copy_rows(
    source: sa.Connection, target: sa.Connection, convert: Callable[[str, Row], Row] = lambda _, row: row
) -> None:
    """Between two databases of one revision, of either engine. The target's tables are empty."""
    theirs, ours = _tables(source), _tables(target)
    for table in ours.sorted_tables:
        if table.name != "alembic_version" and table.name in theirs.tables:
            rows = source.execute(
                theirs.tables[table.name].select().execution_options(yield_per=_ROWS_AT_ONCE)
            )
            for some in rows.mappings().partitions():
                target.execute(table.insert(), [convert(table.name, dict(row)) for row in some])


def _tables(connection: sa.Connection) -> sa.MetaData:
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return metadata


def _take_a_moment(
    source: sa.Engine, copy: sa.Engine, folder: Path, archive: ArchiveWriter, keyring: Keyring
) -> tuple[list[int], list[str]]:
    """Copies the database, and the checkpoints that it names. Returns its jobs, and the files that lack."""

    def with_secrets_sealed(table: str, row: Row) -> Row:
        """An older release's database has them in the clear."""
        return row | {"spec": sealing.sealed_spec(row["spec"], keyring)} if table == jobs.name else row

    missed_before: list[str] = []
    for _ in range(_TRIES):
        with source.connect() as moment:
            if not (revision := engines.revision_of(moment)):
                raise NotFoundError("The database is empty. Give --database as the job manager has it.")
            engines.refuse_if_newer(revision)
            missed = _add_checkpoints(moment, folder, archive)
            if set(missed) <= set(missed_before):  # else a job has replaced a checkpoint since this moment
                with copy.begin() as target:
                    engines.migrate(target, revision)
                    copy_rows(moment, target, with_secrets_sealed)
                return list(moment.scalars(sa.select(jobs.c.id))), missed
            missed_before = missed
    raise ElastrainError("Jobs replace their checkpoints faster than these can be copied. Pause some.")


def _add_checkpoints(moment: sa.Connection, folder: Path, archive: ArchiveWriter) -> list[str]:
    """Those that can still be replaced. Returns the files that were gone."""
    query = (
        sa.select(checkpoints.c.job_id, checkpoints.c.digests).join(jobs).where(jobs.c.state.not_in(ENDED))
    )
    rows = moment.execute(query.order_by(jobs.c.held_since.is_(None), checkpoints.c.id))
    named = dict.fromkeys(f"blobs/jobs/{job_id}/{digest}" for job_id, digests in rows for digest in digests)
    wanted, missed = [name for name in named if name not in archive], []
    for start in range(0, len(wanted), _OPEN_AT_ONCE):
        with contextlib.ExitStack() as stack:
            opened = {}
            for name in wanted[start : start + _OPEN_AT_ONCE]:  # an open file outlasts its deletion
                try:
                    opened[name] = stack.enter_context((folder / name).open("rb"))
                except FileNotFoundError:
                    missed.append(name)
            for name, file in opened.items():
                archive.add(name, file)
    return missed


def _files(folder: Path, tls_folder: Path, job_ids: list[int]) -> Iterator[tuple[str, Path]]:
    """Files are stored before the rows that name them, so these are at least what the moment needs."""
    yield from ((name, folder / name) for name in FILES)
    yield from ((f"tls/{path.name}", path) for path in tls_folder.glob("*.pem"))
    of_jobs = [f"{kind}/{job_id}/*" for job_id in job_ids for kind in ("blobs/jobs", "logs")]
    for pattern in ("blobs/users/*/*", *of_jobs):
        with contextlib.suppress(FileNotFoundError):
            yield from ((path.relative_to(folder).as_posix(), path) for path in folder.glob(pattern))


def _note_what_expired_meanwhile(source: sa.Engine, copy: sa.Engine) -> None:
    """So that the restored cluster does not offer files of which it has only a part."""
    with source.connect() as present, copy.begin() as target:
        if "files_expired" in _tables(target).tables["jobs"].c:
            expired = [
                {"job": each} for each in present.scalars(sa.select(jobs.c.id).where(jobs.c.files_expired))
            ]
            mark = jobs.update().where(jobs.c.id == sa.bindparam("job"), jobs.c.ended_at.is_not(None))
            if expired:
                target.execute(mark.values(files_expired=True), expired)
