"""Makes a backup the state of a stopped job manager. What was there is set aside, never deleted."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import sqlalchemy as sa

from elastrain.errors import ConflictError
from elastrain.folder_lock import locked
from elastrain.home import private_folder
from elastrain_job_manager.backup import copy_rows
from elastrain_job_manager.backup_archive import DATABASE, FILES, FOLDERS, unpack
from elastrain_job_manager.store import engines
from elastrain_job_manager.store.schema import events, workers
from elastrain_job_manager.store.transaction import Transaction
from elastrain_job_manager.upkeep import lose_workers

SKIPPED_IDS = 1000

_STATE = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", *FOLDERS, *FILES)
_BEFORE_TLS = "0001"
_WAY_OUT = "Give --replace, which sets that aside."


class Restored(NamedTuple):
    made_at: float
    jobs: int
    set_aside: list[str]


def restore(source: IO[bytes], folder: Path, database_url: str, *, replacing: bool) -> Restored:
    aside = f"before_restore_{time.time_ns() // 10**6}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(folder, "job manager"))
        present = [name for name in _STATE if os.path.lexists(folder / name)]
        if present and not replacing:
            raise ConflictError(f"{folder} already holds a cluster's state. {_WAY_OUT}")
        server, tables = None, []
        if database_url:
            engine = stack.enter_context(engines.using(engines.writing_engine(database_url)))
            server = stack.enter_context(engine.begin())
            if (tables := sa.inspect(server).get_table_names()) and not replacing:
                raise ConflictError(f"The database already has tables. {_WAY_OUT}")

        staging = stack.enter_context(_staging(folder))
        made_at = unpack(source, staging)
        with engines.using(engines.writing_engine(staging / DATABASE)) as copy, copy.begin() as restored:
            if engines.revision_of(restored) == _BEFORE_TLS:
                (staging / "plain-text").touch()  # as the job manager would have noted, had it upgraded
            engines.migrate(restored)
            jobs = _lose_every_worker(Transaction(restored, time.time(), ""))
            if server:
                _set_tables_aside(server, tables, aside)
                engines.migrate(server)
                copy_rows(restored, server)
            _skip_ids(server or restored)
        if server:
            (staging / DATABASE).unlink()

        for name in present:
            (folder / name).rename(private_folder(folder / aside) / name)
        for parent, _, _ in os.walk(staging):
            _make_durable(parent)
        for path in list(staging.iterdir()):
            path.rename(folder / path.name)
        _make_durable(folder)
    places = [(str(folder / aside), present), (f"the schema {aside}", tables)]
    return Restored(made_at, jobs, [place for place, content in places if content])


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = folder / "restoring"
    shutil.rmtree(staging, ignore_errors=True)  # left by a restore that was killed
    try:
        yield private_folder(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _make_durable(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lose_every_worker(tx: Transaction) -> int:
    """Those that still run have gone on since the backup. Returns the number of jobs."""
    for node in tx.nodes():
        tx.save_node(replace(node, online=False))
        lose_workers(tx, node.name)
    return sum(tx.count_jobs_by_state().values())


def _set_tables_aside(server: sa.Connection, tables: list[str], schema: str) -> None:
    if tables:
        server.execute(sa.schema.CreateSchema(schema))
    for table in map(server.dialect.identifier_preparer.quote, tables):
        server.exec_driver_sql(f"ALTER TABLE {table} SET SCHEMA {schema}")


def _skip_ids(connection: sa.Connection) -> None:
    """Ids were handed out after the backup too, and nobody knows how many.

    A worker's token follows from its id, and receivers drop an event whose id they have seen. So those two go
    on from the time in milliseconds, which counting never overtakes. People type the others.
    """
    inspector = sa.inspect(connection)
    for table in inspector.get_table_names():
        if inspector.get_pk_constraint(table)["constrained_columns"] != ["id"]:
            continue
        last = connection.scalar(sa.select(sa.func.max(sa.column("id"))).select_from(sa.table(table))) or 0
        floor = time.time_ns() // 10**6 if table in (workers.name, events.name) else 0
        values = {"table": table, "last": max(last + SKIPPED_IDS, floor)}
        if connection.dialect.name == "postgresql":
            connection.execute(sa.text("SELECT setval(pg_get_serial_sequence(:table, 'id'), :last)"), values)
        else:
            connection.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = :table"), values)
            connection.execute(sa.text("INSERT INTO sqlite_sequence VALUES (:table, :last)"), values)
