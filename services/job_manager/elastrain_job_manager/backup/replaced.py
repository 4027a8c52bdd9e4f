"""What a restore must not turn back: tokens that have ended, jobs that have run, and ids that were used."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from elastrain_job_manager.domain.records import State, UserRecord
from elastrain_job_manager.domain.stopping import stop
from elastrain_job_manager.store.schema import events, workers
from elastrain_job_manager.store.transaction import Transaction

SKIPPED_IDS = 1000


class Replaced(NamedTuple):
    users: list[UserRecord]
    last_ids: dict[str, int]
    jobs_gone_on: set[int]
    """Those that have started, or ended."""


def read_replaced(connection: sa.Connection) -> Replaced:
    """From a database of any format."""
    users = [
        UserRecord(
            row["name"], bool(row["admin"]), None, 1.0, row["token_hash"], expires_at=row.get("expires_at")
        )
        for row in connection.execute(sa.text("SELECT * FROM users")).mappings()
    ]
    gone_on = sa.text("SELECT id FROM jobs WHERE started_at IS NOT NULL OR ended_at IS NOT NULL")
    return Replaced(users, _last_ids(connection), set(connection.scalars(gone_on)))


def hold_back(tx: Transaction, jobs_gone_on: Collection[int]) -> list[int]:
    """Pauses the jobs that only the backup takes for unstarted, so that none runs twice unasked."""
    held = [job for job in tx.scheduled_jobs() if job.id in jobs_gone_on and job.started_at is None]
    for job in held:
        with tx.changing(job):
            stop(
                job, State.PAUSED, "Paused by a restore: it ran, or was cancelled, after the backup.", tx.now
            )
    return [job.id for job in held]


def keep_revocations(tx: Transaction, later_users: list[UserRecord], *, same_cluster: bool) -> None:
    for later in later_users:
        if kept := _as_restored(tx.user(later.name), later, same_cluster):
            tx.save_user(kept)


def _as_restored(saved: UserRecord | None, later: UserRecord, same_cluster: bool) -> UserRecord | None:
    """None: as the backup has it."""
    if later.token_hash is None:
        return replace(saved or later, token_hash=None)  # the row outlasts this restore, for the next one
    if saved and same_cluster:  # a user who was revoked and added again has only the new token
        return replace(saved, token_hash=later.token_hash, admin=later.admin, expires_at=later.expires_at)
    return None


def skip_ids(connection: sa.Connection, known_last_ids: Mapping[str, int]) -> None:
    """Ids were handed out after the backup too, and often nobody knows how many.

    A worker's token follows from its id, and receivers drop an event whose id they have seen. So those two go
    on from the time in milliseconds, which counting never overtakes. People type the others.
    """
    for table, last in _last_ids(connection).items():
        floor = time.time_ns() // 10**6 if table in (workers.name, events.name) else 0
        values = {"table": table, "last": max(last + SKIPPED_IDS, floor, known_last_ids.get(table, 0))}
        if connection.dialect.name == "postgresql":
            connection.execute(sa.text("SELECT setval(pg_get_serial_sequence(:table, 'id'), :last)"), values)
        else:
            connection.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = :table"), values)
            connection.execute(sa.text("INSERT INTO sqlite_sequence VALUES (:table, :last)"), values)


def _last_ids(connection: sa.Connection) -> dict[str, int]:
    inspector = sa.inspect(connection)
    return {
        table: connection.scalar(sa.select(sa.func.max(sa.column("id"))).select_from(sa.table(table))) or 0
        for table in inspector.get_table_names()
        if inspector.get_pk_constraint(table)["constrained_columns"] == ["id"]
    }
