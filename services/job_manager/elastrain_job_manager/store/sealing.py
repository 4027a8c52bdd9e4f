"""Seals the secrets in a database of format 0004 or older, which holds them in the clear."""

import contextlib
from typing import Any

import sqlalchemy as sa

from elastrain.base.errors import ElastrainError
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.store.secrets_key import Keyring

LAST_CLEAR_REVISION = "0004"

_jobs = sa.table("jobs", sa.column("id"), sa.column("spec", sa.LargeBinary), sa.column("ended_at"))


def sealed_spec(stored: bytes, keyring: Keyring) -> bytes:
    spec = JobSpec.FromString(stored)
    sealed = keyring.sealed_once(spec)
    return stored if sealed is spec else sealed.SerializeToString(deterministic=True)


def seal_and_scrub(engine: sa.Engine, keyring: Keyring) -> None:
    """It comes before the migration, so that a crash in between leads here again."""
    with engine.begin() as connection:
        unended = sa.select(_jobs.c.id, _jobs.c.spec).where(_jobs.c.ended_at.is_(None))
        for job_id, stored in connection.execute(unended).all():
            if (sealed := sealed_spec(stored, keyring)) != stored:
                connection.execute(_jobs.update().where(_jobs.c.id == job_id).values(spec=sealed))
    _scrub(engine)


def _scrub(engine: sa.Engine) -> None:
    """Free pages and the write-ahead log keep earlier rows, those of jobs that ended long ago too."""
    with contextlib.closing(engine.raw_connection()) as pooled:
        connection: Any = pooled.driver_connection  # neither engine vacuums inside a transaction
        try:
            if engine.name == "sqlite":
                connection.execute("VACUUM")
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            else:
                connection.autocommit = True
                connection.execute("VACUUM (FULL, ANALYZE) jobs")
                connection.execute("VACUUM FULL pg_statistic")  # which keeps samples of each column
                connection.autocommit = False
        except engine.dialect.loaded_dbapi.Error as error:
            raise ElastrainError(
                f"The database cannot be rewritten without its old secrets: {error}. This needs free room "
                "for two copies of it."
            ) from None
