"""When each worker held its devices without using them."""

import sqlalchemy as sa

from elastrain_job_manager.store.schema import idle_spans
from elastrain_job_manager.store.transaction import Transaction


def extend(tx: Transaction, worker_id: int, since: float) -> None:
    """The worker has been idle from `since` until now. Its spans never overlap."""
    reaching = idle_spans.update().filter_by(worker_id=worker_id).where(idle_spans.c.ended_at >= since)
    latest = sa.select(sa.func.max(idle_spans.c.id)).filter_by(worker_id=worker_id).scalar_subquery()
    if not tx.run(reaching.where(idle_spans.c.id == latest), {"ended_at": tx.now}).rowcount:
        tx.run(idle_spans.insert(), {"worker_id": worker_id, "began_at": since, "ended_at": tx.now})


def between(tx: Transaction, start: float, end: float) -> dict[int, list[tuple[float, float]]]:
    """By worker."""
    query = sa.select(*idle_spans.c["worker_id", "began_at", "ended_at"])
    found: dict[int, list[tuple[float, float]]] = {}
    for worker_id, began, ended in tx.run(
        query.where(idle_spans.c.ended_at > start, idle_spans.c.began_at < end)
    ):
        found.setdefault(worker_id, []).append((began, ended))
    return found
