"""One writer, many readers, and a way to wait for a change."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from elastrain.base import tracing
from elastrain.base.errors import UnavailableError
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.store.engines import cause_of, is_outage, open_engine, reading_engine
from elastrain_job_manager.store.secrets_key import NO_KEYS, Keyring
from elastrain_job_manager.store.transaction import Transaction

T = TypeVar("T")


class Database:
    most_changes_in_a_commit = 1000

    def __init__(self, place: Path | str, keyring: Keyring = NO_KEYS) -> None:
        """`place` is SQLite's file, or PostgreSQL's URL."""
        self._engine = open_engine(place, keyring)
        self._keyring = keyring
        self._reading_engine = reading_engine(place)
        self._readers = ThreadPoolExecutor(2, "read")
        self._writer = ThreadPoolExecutor(1, "write")
        self._waiting: list[tuple[Callable[[Transaction], Any], str, asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._changes_of_topic: Counter[str] = Counter()
        self._changed_jobs: set[int] = set()
        self._scheduled: dict[int, JobRecord] | None = None
        self._refreshing = asyncio.Lock()

    async def close(self) -> None:
        if self._committing:
            await self._committing
        self._readers.shutdown()
        self._writer.shutdown()
        self._engine.dispose()
        self._reading_engine.dispose()

    async def read(self, query: Callable[[Transaction], T]) -> T:
        def run() -> T:
            with _failures_as_outages(), self._reading_engine.connect() as connection:
                return query(Transaction(connection, time.time(), "", self._keyring))

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(self, change: Callable[[Transaction], T]) -> T:
        """Returns once the change is on disk. If it raises, none of it is kept."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((change, tracing.current_traceparent(), result))
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_waiting())
        return await result

    @contextlib.contextmanager
    def watching(self, topic: str) -> Iterator[asyncio.Event]:
        """An event that is set when `topic` changes. Enter before reading, so that no change is missed."""
        changed = asyncio.Event()
        self._watchers.setdefault(topic, set()).add(changed)
        try:
            yield changed
        finally:
            self._watchers[topic].discard(changed)
            if not self._watchers[topic]:
                del self._watchers[topic]

    def version_of(self, topic: str) -> int:
        """What was read after this call stays true for as long as this does. Not for a job's topic."""
        return self._changes_of_topic[topic]

    async def scheduled_jobs(self) -> list[JobRecord]:
        """Queued, running and frozen jobs, oldest first, read only. An unchanged job is the same object."""
        async with self._refreshing:
            stale, self._changed_jobs = self._changed_jobs, set()
            try:
                if self._scheduled is None:
                    self._scheduled = {job.id: job for job in await self.read(Transaction.scheduled_jobs)}
                elif stale:
                    for job in await self.read(lambda tx: tx.jobs_by_id(stale)):
                        self._scheduled[job.id] = job
                        if job.state not in (State.QUEUED, State.RUNNING) and job.frozen_at is None:
                            del self._scheduled[job.id]
            except BaseException:
                self._changed_jobs |= stale
                raise
            return [self._scheduled[job_id] for job_id in sorted(self._scheduled)]

    def notify(self, topic: str) -> None:
        if not topic.startswith("jobs/"):
            self._changes_of_topic[topic] += 1
        for changed in self._watchers.get(topic, ()):
            changed.set()

    async def read_when(
        self, topic: str, query: Callable[[Transaction], T], wanted: Callable[[T], bool], seconds: float
    ) -> T:
        """The query's result once it is `wanted`, or as it is after `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            with self.watching(topic) as changed:
                result = await self.read(query)
                if wanted(result):
                    return result
                try:
                    async with asyncio.timeout(deadline - time.monotonic()):
                        await changed.wait()
                except TimeoutError:
                    return result

    async def _commit_waiting(self) -> None:
        # Changes that arrive during a commit share the next one, and so its fsync.
        while self._waiting:
            batch = self._waiting[: self.most_changes_in_a_commit]
            del self._waiting[: len(batch)]
            changes = [(change, traceparent) for change, traceparent, _ in batch]
            done: list[Transaction] = []
            try:
                outcomes = await asyncio.get_running_loop().run_in_executor(
                    self._writer, self._commit, changes, done
                )
            except Exception as error:
                outcomes = [error] * len(batch)
            # Even after an error, since a commit whose answer was lost may have happened.
            for transaction in done:
                self._changed_jobs |= transaction.changed_jobs
            for topic in set().union(*(transaction.topics for transaction in done)):
                self.notify(topic)
            for (_, _, result), outcome in zip(batch, outcomes, strict=True):
                if result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)

    def _commit(
        self, changes: list[tuple[Callable[[Transaction], Any], str]], done: list[Transaction]
    ) -> list[Any]:
        outcomes: list[Any] = []
        with _failures_as_outages(), self._engine.begin() as connection:
            for change, traceparent in changes:
                transaction = Transaction(connection, time.time(), traceparent, self._keyring)
                # By hand, since SQLAlchemy names each savepoint anew and so compiles each.
                connection.exec_driver_sql("SAVEPOINT change")
                try:
                    outcomes.append(change(transaction))
                    done.append(transaction)
                except Exception as error:
                    if is_outage(error):
                        raise  # a full disk, say: SQLite may have rolled back the whole batch
                    connection.exec_driver_sql("ROLLBACK TO SAVEPOINT change")
                    outcomes.append(error)
                connection.exec_driver_sql("RELEASE SAVEPOINT change")
        return outcomes


@contextlib.contextmanager
def _failures_as_outages() -> Iterator[None]:
    """A full disk or a server that restarts will pass, so callers are told to try again."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        if not is_outage(error):
            raise
        raise UnavailableError(f"The job manager cannot use its database: {cause_of(error)}.") from None
