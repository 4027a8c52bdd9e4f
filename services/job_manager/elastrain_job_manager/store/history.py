"""Metrics over time, and the queries that read many jobs or workers at once."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.store.jobs import ANY_JOB, Narrowing
from elastrain_job_manager.store.schema import job_tags, jobs, metadata, workers
from elastrain_job_manager.store.transaction import Transaction

MAX_POINTS = 500
MAX_CURVES = 24
MAX_METRIC_NAME_CHARACTERS = 100

_FIRST_GAP_SECONDS = 0.9  # every other report
_ROWS_AT_ONCE = 1000

points = sa.Table(
    "points",
    metadata,
    sa.Column(
        "job_id",
        sa.BigInteger().with_variant(sa.Integer, "sqlite"),
        sa.ForeignKey("jobs.id"),
        primary_key=True,
    ),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("gap_seconds", sa.Double, nullable=False),  # the least time to the next point
    sa.Column("chief_id", sa.BigInteger, nullable=False),
    sa.Column("input_wait", sa.Double),
    sa.Column("metrics", sa.JSON, nullable=False),  # values as text, since JSON has no NaN
)

# Built once, since it runs for every report.
_LATEST_POINT = (
    sa.select(points.c.step, points.c.created_at, points.c.gap_seconds, workers.c.run)
    .outerjoin_from(points, workers, workers.c.id == points.c.chief_id)
    .where(points.c.job_id == sa.bindparam("job"))
    .order_by(points.c.step.desc())
    .limit(1)
)


class Point(NamedTuple):
    step: int
    created_at: float
    chief_id: int
    input_wait: float | None
    metrics: dict[str, str]


class Stay(NamedTuple):
    """A worker's life, or a part of it between two freezes."""

    job_id: int
    user: str
    device_ids: list[str]
    share: float
    rank: int
    start: float
    end: float
    worker_id: int = 0
    node: str = ""
    device_type: str = ""


def record_point(tx: Transaction, job: JobRecord) -> None:
    """Called after each report of the job's chief. When a job has too many points, every other one goes."""
    if not job.step:
        return
    latest = tx.run(_LATEST_POINT, {"job": job.id}).first()
    if latest and (latest.run or job.run) < job.run:  # it has started again from the top
        tx.run(points.delete().where(points.c.job_id == job.id))
        latest = None
    # A job that went back to a checkpoint repeats steps, and while it replays its script it reports old ones.
    if latest and (job.step <= latest.step or tx.now - latest.created_at < latest.gap_seconds):
        return
    gap, own = latest.gap_seconds if latest else _FIRST_GAP_SECONDS, points.c.job_id == job.id
    if tx.run(sa.select(sa.func.count()).where(own)).scalar_one() >= MAX_POINTS:
        steps = tx.run(sa.select(points.c.step).where(own).order_by("step")).scalars().all()
        tx.run(points.delete().where(own, points.c.step.in_(steps[1::2])))
        gap *= 2
    point = Point(
        step=job.step,
        created_at=tx.now,
        chief_id=job.chief.id if job.chief else 0,
        input_wait=job.input.get("wait_fraction", 0.0) if job.input else None,
        metrics=charted_metrics(job),
    )
    tx.run(points.insert(), point._asdict() | {"job_id": job.id, "gap_seconds": gap})


def charted_metrics(job: JobRecord) -> dict[str, str]:
    names = [name for name in job.metrics if len(name) <= MAX_METRIC_NAME_CHARACTERS]
    names.sort(key=lambda name: (name.removeprefix("val_") != "loss", name.removeprefix("val_"), name))
    return {name: job.metrics[name] for name in names[:MAX_CURVES]}


def points_of(tx: Transaction, job: JobRecord) -> list[Point]:
    """Of its present run. An earlier run's stay in the table until this one reports."""
    earlier_chiefs = sa.select(workers.c.id).where(workers.c.job_id == job.id, workers.c.run < job.run)
    own = sa.and_(points.c.job_id == job.id, points.c.chief_id.not_in(earlier_chiefs))
    query = sa.select(*points.c[Point._fields]).where(own).order_by("step")
    return [Point(*row) for row in tx.run(query)]


def stays(
    tx: Transaction, start: float, end: float, *, user: str = "", newest: int | None = None
) -> Iterator[Stay]:
    """Of the workers that lived between `start` and `end`, cut to that span."""
    ended_at, devices = workers.c.ended_at, sa.cast(workers.c.device_ids, sa.Text)
    parsed = functools.cache(json.loads)  # the same few lists come again and again
    identity = (workers.c.id, workers.c.node, workers.c.device_type)
    share_rank_start = (workers.c.share, workers.c.rank, workers.c.created_at)
    frozen = sa.cast(workers.c.frozen_spans, sa.Text)
    query = (
        sa.select(workers.c.job_id, jobs.c.user, devices, *share_rank_start, ended_at, frozen, *identity)
        .join_from(workers, jobs)
        .where(sa.or_(ended_at.is_(None), ended_at > start), workers.c.created_at < end)
        .execution_options(yield_per=_ROWS_AT_ONCE)
    )
    if user:
        query = query.where(jobs.c.user == user)
    if newest:
        query = query.order_by(sa.func.coalesce(ended_at, tx.now).desc()).limit(newest)
    for job_id, owner, ids, share, rank, began, ended, spans, *rest in tx.run(query):
        for since, until in _outside(parsed(spans), max(began, start), min(ended or tx.now, end)):
            yield Stay(job_id, owner, parsed(ids), share, rank, since, until, *rest)


def _outside(spans: list[list[float]], start: float, end: float) -> list[tuple[float, float]]:
    """The spans are in order, and the last may have no end."""
    if not spans:
        return [(start, end)]
    edges = [start, *(end if edge is None else edge for span in spans for edge in span), end]
    pieces = (
        (max(since, start), min(until, end)) for since, until in zip(edges[::2], edges[1::2], strict=True)
    )
    return [(since, until) for since, until in pieces if since < until]


def display_names(tx: Transaction, job_ids: Collection[int]) -> dict[int, str]:
    ids = list(job_ids)
    names: dict[int, str] = {}
    for first in range(0, len(ids), _ROWS_AT_ONCE):
        query = sa.select(jobs.c.id, jobs.c.spec).where(jobs.c.id.in_(ids[first : first + _ROWS_AT_ONCE]))
        names |= {job_id: JobSpec.FromString(spec).display_name for job_id, spec in tx.run(query)}
    return names


def tags_of_jobs(tx: Transaction) -> dict[int, list[str]]:
    tags: dict[int, list[str]] = {}
    for tag, job_id in tx.run(sa.select(job_tags.c.tag, job_tags.c.job_id)):
        tags.setdefault(job_id, []).append(tag)
    return tags


def count_jobs(tx: Transaction, state: State) -> Counter[str]:
    """By user."""
    query = sa.select(jobs.c.user, sa.func.count()).where(jobs.c.state == state).group_by(jobs.c.user)
    return Counter(dict(tx.run(query).all()))


def held_devices(tx: Transaction) -> dict[str, float]:
    """By user."""
    query = sa.select(jobs.c.user, workers.c.device_ids, workers.c.share).join_from(workers, jobs)
    held: dict[str, float] = {}
    for user, device_ids, share in tx.run(
        query.where(workers.c.ended_at.is_(None), jobs.c.frozen_at.is_(None))
    ):
        held[user] = held.get(user, 0) + len(device_ids) * share
    return held


def head_of_queue(tx: Transaction, size: int) -> list[int]:
    order = (jobs.c.queue_place == 0, jobs.c.queue_place, jobs.c.id)
    query = sa.select(jobs.c.id).where(jobs.c.state == State.QUEUED).order_by(*order).limit(size)
    return list(tx.run(query).scalars())


def oldest_queue_time(tx: Transaction) -> float | None:
    entered = sa.func.coalesce(jobs.c.waiting_since, jobs.c.created_at)
    oldest: float | None = tx.run(
        sa.select(sa.func.min(entered)).where(jobs.c.state == State.QUEUED)
    ).scalar()
    return oldest


def search_jobs(
    tx: Transaction,
    size: int,
    before_id: int | None = None,
    wanted: Callable[[int, str, str, str], bool] | None = None,
    *,
    narrowing: Narrowing = ANY_JOB,
    **equal: str,
) -> list[int]:
    """Ids, newest first. `equal` names columns, and an empty value matches any.

    `wanted` takes a job's id, name, user and sweep.
    """
    query = sa.select(jobs.c.id).where(*narrowing.conditions()).order_by(jobs.c.id.desc())
    query = query.filter_by(**{column: value for column, value in equal.items() if value})
    if before_id is not None:
        query = query.where(jobs.c.id < before_id)
    if not wanted:
        return list(tx.run(query.limit(size)).scalars())
    # A name is inside the spec, beside text that only its owner may search.
    found, described = [], query.add_columns(jobs.c.spec, jobs.c.user, jobs.c.sweep_id)
    with tx.run(described.execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
        for job_id, spec, user, sweep_id in rows:
            if wanted(job_id, JobSpec.FromString(spec).display_name, user, sweep_id):
                found.append(job_id)
                if len(found) == size:
                    break
    return found


def jobs_with_ids(tx: Transaction, job_ids: list[int]) -> list[JobRecord]:
    """In the order given."""
    found = {job.id: job for job in tx._jobs(jobs.select().where(jobs.c.id.in_(job_ids)))}
    return [found[job_id] for job_id in job_ids]
