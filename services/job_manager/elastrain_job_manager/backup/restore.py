"""Makes a backup the state of a stopped job manager. What was there is set aside, never deleted."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import sqlalchemy as sa

from elastrain.base.errors import ConflictError, ElastrainError
from elastrain_job_manager.backup import credentials as credentials
from elastrain_job_manager.backup import swap as swap
from elastrain_job_manager.backup.archive import DATABASE, SIGNING_KEY, fingerprint, unpack
from elastrain_job_manager.backup.create import copy_rows
from elastrain_job_manager.backup.replaced import (
    Replaced,
    hold_back,
    keep_revocations,
    read_replaced,
    skip_ids,
)
from elastrain_job_manager.loops.upkeep import lose_workers
from elastrain_job_manager.store import engines
from elastrain_job_manager.store.missing_key import jobs_without_key
from elastrain_job_manager.store.secrets_key import Keyring, keep_keys, keyring_of
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.folder_lock import locked

_WAY_OUT = "Give --replace, which sets that aside."


class Restored(NamedTuple):
    made_at: float
    jobs: int
    set_aside: list[str]
    credentials_without_key: list[str]
    jobs_without_key: list[int]
    jobs_held_back: list[int]
    knows_revocations: bool
    """False where no earlier state could be read."""


def restore(
    source: IO[bytes],
    folder: Path,
    database_url: str,
    *,
    replacing: bool,
    tls_folder: Path | None = None,
    keys: Sequence[str] = (),
) -> Restored:
    """`keys` are kept beside those that the job manager has."""
    aside = f"before_restore_{time.time_ns() // 10**6}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(folder, "job manager"))
        swap.finish_swap(folder)
        if swap.present_state(folder) and not replacing:
            raise ConflictError(f"{folder} already holds a cluster's state. {_WAY_OUT}")
        server, tables = None, []
        if database_url:
            server = stack.enter_context(engines.using(engines.writing_engine(database_url)))
            if (tables := sa.inspect(server).get_table_names()) and not replacing:
                raise ConflictError(f"The database already has tables. {_WAY_OUT}")

        staging = stack.enter_context(swap.staging_in(folder))
        header = unpack(source, staging)
        keep_keys(folder, list(keys))
        keyring, same_cluster = keyring_of(folder), header.cluster == fingerprint(folder / SIGNING_KEY)
        lacking = credentials.open_credentials(staging, keyring)
        certificates = {}
        if tls_folder and tls_folder.resolve() != (folder / "tls").resolve():
            certificates = credentials.certificates_for(tls_folder.absolute(), folder, staging)
        credentials.keep_present_credentials(folder, staging, same_cluster=same_cluster)

        replaced = _read_replaced(server if tables else None, folder, keyring)
        later_users, last_ids, gone_on = replaced or Replaced([], {}, set())
        with engines.using(engines.open_engine(staging / DATABASE, keyring)) as copy, copy.begin() as rows:
            skip_ids(rows, last_ids)  # before the events that follow
            tx = Transaction(rows, time.time(), "", keyring)
            keep_revocations(tx, later_users, same_cluster=same_cluster)
            _lose_every_worker(tx)
            held = hold_back(tx, gone_on if same_cluster else ())
            jobs, unopened = sum(tx.count_jobs_by_state().values()), [job.id for job in jobs_without_key(tx)]
        with swap.swapping(folder, aside):
            if tls_folder and certificates:
                credentials.replace_certificates(tls_folder, certificates, folder / aside / "tls-dir")
            if server:
                _move_into(server, staging / DATABASE, aside, last_ids)
    places = [(str(folder / aside), (folder / aside).exists()), (f"the schema {aside}", bool(tables))]
    set_aside = [place for place, is_used in places if is_used]
    return Restored(header.made_at, jobs, set_aside, lacking, unopened, held, replaced is not None)


def _read_replaced(server: sa.Engine | None, folder: Path, keyring: Keyring) -> Replaced | None:
    """None if there is none, or it is damaged. It stays on the disk, so its secrets are sealed too."""
    if server is None and not (folder / DATABASE).is_file():
        return None
    replaced = None
    with contextlib.suppress(ElastrainError, sa.exc.DatabaseError), contextlib.ExitStack() as stack:
        engine = server or stack.enter_context(engines.using(engines.writing_engine(folder / DATABASE)))
        with engine.connect() as connection:
            replaced = read_replaced(connection)
        engines.seal_old_secrets(engine, keyring)
    return replaced


def _lose_every_worker(tx: Transaction) -> None:
    """Those that still run have gone on since the backup."""
    for node in tx.nodes():
        tx.save_node(replace(node, online=False))
        lose_workers(tx, node.name)


def _move_into(server: sa.Engine, database: Path, schema: str, last_ids: dict[str, int]) -> None:
    """In one transaction, which sets the server's tables aside."""
    copy = engines.reading_engine(database)
    with copy.connect() as rows, server.begin() as target:
        if tables := sa.inspect(target).get_table_names():
            target.execute(sa.schema.CreateSchema(schema))
        for table in map(target.dialect.identifier_preparer.quote, tables):
            target.exec_driver_sql(f"ALTER TABLE {table} SET SCHEMA {schema}")
        engines.migrate(target)
        copy_rows(rows, target)
        skip_ids(target, last_ids)
    copy.dispose()
    database.unlink()
