"""Searches. Their trials are ordinary jobs of a sweep."""

from typing import Any

import sqlalchemy as sa

from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain.records import ENDED, SearchRecord
from elastrain_job_manager.store.schema import searches
from elastrain_job_manager.store.topics import SEARCHES_TOPIC
from elastrain_job_manager.store.transaction import Transaction


def add(tx: Transaction, record: SearchRecord) -> None:
    record.spec = tx.keyring.sealed(record.spec)
    tx.run(
        searches.insert(),
        {"sweep_id": record.sweep_id, "user": record.user, "finished": False} | _changing(tx, record),
    )


def save(tx: Transaction, record: SearchRecord) -> None:
    tx.run(searches.update().filter_by(sweep_id=record.sweep_id), _changing(tx, record))


def close(tx: Transaction, record: SearchRecord, reason: str) -> None:
    """Before its time. It makes no more trials."""
    record.search.closed, record.search.reason = True, record.search.reason or reason
    save(tx, record)


def cancel(tx: Transaction, record: SearchRecord, by: str) -> None:
    """One that has run to its end stays as it is."""
    if tx.states_of([record.sweep_id])[record.sweep_id] not in ENDED:
        close(tx, record, f"Cancelled by {by}.")


def find(tx: Transaction, sweep_id: str) -> SearchRecord | None:
    """None for a sweep that is no search."""
    return next(iter(_records(tx, searches.c.sweep_id == sweep_id)), None)


def unfinished(tx: Transaction) -> list[SearchRecord]:
    """Those that have trials still to make, or to judge."""
    return _records(tx, ~searches.c.finished)


def finish(tx: Transaction, sweep_id: str) -> None:
    tx.run(searches.update().filter_by(sweep_id=sweep_id), {"finished": True})


def _changing(tx: Transaction, record: SearchRecord) -> dict[str, Any]:
    tx.topics.add(SEARCHES_TOPIC)
    if record.search.closed:
        record.spec.secrets.update(dict.fromkeys(record.spec.secrets, ""))
    return {
        "spec": record.spec.SerializeToString(),
        "search": record.search.SerializeToString(),
        "closed": record.search.closed,
    }


def _records(tx: Transaction, condition: sa.ColumnElement[bool]) -> list[SearchRecord]:
    return [
        SearchRecord(row.sweep_id, row.user, JobSpec.FromString(row.spec), Search.FromString(row.search))
        for row in tx.run(searches.select().where(condition))
    ]
