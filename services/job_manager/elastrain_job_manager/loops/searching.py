"""Runs the searches: it judges their trials, stops the weak ones, and makes the next.

All that it knows is in the database, so a search goes on after a restart.
"""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, field

from elastrain.base.errors import ElastrainError, UnavailableError
from elastrain.base.ranking import default_metric, higher_is_better
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain import lifecycle
from elastrain_job_manager.domain.records import ENDED, JobRecord, SearchRecord, State, StopCause
from elastrain_job_manager.domain.seeds import seed_of_sampler
from elastrain_job_manager.domain.tuner import Tuner, trial_of
from elastrain_job_manager.store import metric_rows, searches
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.metric_rows import StoredRow
from elastrain_job_manager.store.pipelines import new_job
from elastrain_job_manager.store.topics import SEARCHES_TOPIC
from elastrain_job_manager.store.transaction import Transaction

log = logging.getLogger(__name__)

_REST_SECONDS = 0.05
_RETRY_SECONDS = 2.0
_ROWS_AT_ONCE = 5000


async def run_searches(database: Database) -> None:
    runners: dict[str, _Runner] = {}
    while True:
        with database.watching(SEARCHES_TOPIC) as changed:
            try:
                records = await database.read(searches.unfinished)
            except UnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            runners = {each.sweep_id: runners.get(each.sweep_id) or _Runner(database) for each in records}
            has_failed = False
            for record in records:
                try:
                    await runners[record.sweep_id].make_a_round(record)
                except Exception as error:
                    is_a_bug = not isinstance(error, ElastrainError)
                    log.error("A round of %s failed: %s", record.sweep_id, error, exc_info=is_a_bug)
                    del runners[record.sweep_id]  # it may know of trials that were never stored
                    has_failed = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if has_failed else None):
                    await changed.wait()
        await asyncio.sleep(_REST_SECONDS)


@dataclass
class _Decisions:
    to_stop: set[int] = field(default_factory=set)
    proposals: list[tuple[int, dict[str, str]]] = field(default_factory=list)


class _Runner:
    """Of one search."""

    _tuner: Tuner

    def __init__(self, database: Database) -> None:
        self._database = database
        self._numbers: dict[int, int] | None = None
        """Of the trials whose end the tuner has not been told, by job."""
        self._last_row = 0

    async def make_a_round(self, record: SearchRecord) -> None:
        if self._numbers is None:
            self._numbers = await self._adopt_trials(record)
        numbers, search, metric_before = self._numbers, record.search, record.search.metric
        # The jobs first: all rows of one that has ended are then among those that are read next.
        jobs = await self._database.read(lambda tx: tx.jobs_by_id(numbers))
        decisions = _Decisions()
        while search.stop_early and (
            rows := await self._database.read(
                lambda tx: metric_rows.since(tx, list(numbers), self._last_row, _ROWS_AT_ONCE)
            )
        ):
            await asyncio.to_thread(self._judge, search, numbers, rows, decisions.to_stop)
            self._last_row = rows[-1].id
            if len(rows) < _ROWS_AT_ONCE:
                break
        await asyncio.to_thread(self._learn_and_propose, search, numbers, jobs, decisions)
        if decisions.to_stop or decisions.proposals or search.metric != metric_before:
            numbers |= await self._database.write(lambda tx: _carry_out(tx, record, decisions))
        if search.closed and not numbers:
            await self._database.write(lambda tx: searches.finish(tx, record.sweep_id))

    async def _adopt_trials(self, record: SearchRecord) -> dict[int, int]:
        jobs = await self._database.read(lambda tx: tx.jobs_of_sweep(record.sweep_id))

        def adopt() -> dict[int, int]:
            self._tuner = Tuner(record.search, seed_of_sampler(record.spec, len(jobs)))
            return {job.id: self._tuner.adopt(job.spec.parameters) for job in jobs}

        return await asyncio.to_thread(adopt)

    def _judge(self, search: Search, numbers: dict[int, int], rows: list[StoredRow], weak: set[int]) -> None:
        for row in rows:
            if search.metric in row.metrics and row.job_id not in weak:
                score = _score(search, float(row.metrics[search.metric]))
                if self._tuner.should_stop(numbers[row.job_id], row.step, score):
                    weak.add(row.job_id)

    def _learn_and_propose(
        self, search: Search, numbers: dict[int, int], jobs: list[JobRecord], decisions: _Decisions
    ) -> None:
        """A trial that is on its way out is replaced at once, so that its devices do not stand idle."""
        for job in jobs:
            is_ending = job.state in ENDED or job.next_state in ENDED
            if is_ending:
                decisions.to_stop.discard(job.id)
            if job.id in decisions.to_stop or State.CANCELLED in (job.state, job.next_state):
                is_early = job.id in decisions.to_stop or job.stop_cause == StopCause.STOPPED_EARLY
                self._tuner.abandon(numbers.pop(job.id), was_stopped_early=is_early)
            elif job.state in ENDED:
                metrics = job.latest_metrics if job.state == State.SUCCEEDED else {}
                if metrics and not search.metric and higher_is_better(default_metric(metrics)) is not None:
                    search.metric = default_metric(metrics)
                    search.highest_is_best = bool(higher_is_better(search.metric))
                self._tuner.finish(numbers.pop(job.id), _score(search, metrics.get(search.metric, math.nan)))
        room = 0 if search.closed else min(search.at_once - len(numbers), search.trials - search.made_trials)
        decisions.proposals = [self._tuner.propose() for _ in range(room)]


def _score(search: Search, value: float) -> float:
    return -value if search.highest_is_best else value


def _carry_out(tx: Transaction, seen: SearchRecord, decisions: _Decisions) -> dict[int, int]:
    """Returns the new trials' numbers, by job."""
    record = searches.find(tx, seen.sweep_id)
    assert record is not None
    search, made = record.search, {}
    if seen.search.metric:
        search.metric, search.highest_is_best = seen.search.metric, seen.search.highest_is_best
    for job in tx.jobs_by_id(decisions.to_stop):
        with tx.changing(job):
            lifecycle.stop_early(job, tx.now)
    for number, values in decisions.proposals:
        if search.closed:  # it has been cancelled meanwhile
            break
        try:
            job = new_job(tx, record.user, trial_of(tx.keyring.opened(record.spec), values))
        except ElastrainError as error:
            searches.close(tx, record, f"It could make no more trials. {error}")
            break
        job.sweep_id = record.sweep_id
        tx.add_job(job)
        made[job.id] = number
        search.made_trials += 1
        search.closed = search.made_trials == search.trials
    searches.save(tx, record)
    return made
