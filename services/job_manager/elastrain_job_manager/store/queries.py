"""What the queries of one transaction share."""

from typing import Any

import sqlalchemy as sa

from elastrain_job_manager.store.secrets_key import NO_KEYS, Keyring


class Queries:
    def __init__(
        self, connection: sa.Connection, now: float, traceparent: str, keyring: Keyring = NO_KEYS
    ) -> None:
        self.run = connection.execute
        self.now = now
        self.traceparent = traceparent
        self.keyring = keyring
        self.topics: set[str] = set()
        self.changed_jobs: set[int] = set()

    def insert(self, statement: sa.Insert, values: dict[str, Any]) -> int:
        """Returns the new row's id. SQLite has RETURNING only from 3.35."""
        key = self.run(statement, values).inserted_primary_key
        assert key is not None
        return int(key[0])
