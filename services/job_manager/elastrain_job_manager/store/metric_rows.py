"""Every row of metrics that a job has reported."""

import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.domain.reports import Row
from elastrain_job_manager.store.schema import metric_rows, workers
from elastrain_job_manager.store.transaction import Transaction

_COLUMNS = metric_rows.c["id", "job_id", "step", "created_at", "metrics"]


class StoredRow(NamedTuple):
    id: int
    job_id: int
    step: int
    created_at: float
    metrics: dict[str, str]


def add(tx: Transaction, job: JobRecord, worker_id: int, rows: Sequence[Row]) -> None:
    """A job that went back to a checkpoint repeats steps. Their rows replace those of the earlier worker."""
    if not rows:
        return
    stored = [
        {"step": row.step, "metrics": row.metrics, "series": zlib.crc32(repr(sorted(row.metrics)).encode())}
        for row in rows
    ]
    if job.generation > 1:
        repeated = metric_rows.delete().where(
            metric_rows.c.job_id == job.id,
            metric_rows.c.worker_id != worker_id,
            metric_rows.c.step == sa.bindparam("at"),
            metric_rows.c.series == sa.bindparam("of"),
        )
        tx.run(repeated, [{"at": row["step"], "of": row["series"]} for row in stored])
    origin = {"job_id": job.id, "run": job.run, "worker_id": worker_id, "created_at": tx.now}
    tx.run(metric_rows.insert(), [row | origin for row in stored])


def note_lines_read(tx: Transaction, worker_id: int, lines: int) -> None:
    """Not through its job's record, since a change of a worker wakes all who wait for the job."""
    tx.run(workers.update().filter_by(id=worker_id), {"metric_lines": lines})


def page(tx: Transaction, job: JobRecord, after_id: int, size: int) -> list[StoredRow]:
    """Of its present run."""
    query = sa.select(*_COLUMNS).filter_by(job_id=job.id, run=job.run).where(metric_rows.c.id > after_id)
    return [StoredRow(*row) for row in tx.run(query.order_by("id").limit(size))]


def since(tx: Transaction, job_ids: Collection[int], after_id: int, size: int) -> list[StoredRow]:
    """Of several jobs, in the order in which they came."""
    query = sa.select(*_COLUMNS).where(metric_rows.c.job_id.in_(job_ids), metric_rows.c.id > after_id)
    return [StoredRow(*row) for row in tx.run(query.order_by("id").limit(size))]


def thinned(tx: Transaction, job: JobRecord, most: int) -> list[StoredRow]:
    """By step. Each series is thinned by itself, so that a rare metric is not lost among frequent ones."""
    own: sa.ColumnElement[bool] = (metric_rows.c.job_id == job.id) & (metric_rows.c.run == job.run)
    if job.report_count > most:
        series = metric_rows.c.series
        number = sa.func.row_number().over(partition_by=series, order_by=metric_rows.c.id.desc())
        count = sa.func.count().over(partition_by=series)
        numbered = sa.select(metric_rows.c.id, number.label("n"), count.label("of")).where(own).subquery()
        own = metric_rows.c.id.in_(
            sa.select(numbered.c.id).where((numbered.c.n - 1) % (numbered.c.of // most + 1) == 0)
        )
    return [StoredRow(*row) for row in tx.run(sa.select(*_COLUMNS).where(own).order_by("step", "id"))]
