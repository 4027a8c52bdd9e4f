"""One writer, many readers, and a way to wait for a change."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from elastrain import tracing
from elastrain.errors import UnavailableError
from elastrain_job_manager.store.engines import cause_of, open_engine, reading_engine
from elastrain_job_manager.store.transaction import Transaction

T = TypeVar("T")


class Database:
    def __init__(self, place: Path | str) -> None:
        """`place` is SQLite's file, or PostgreSQL's URL."""
        self._engine = open_engine(place)
        self._reading_engine = reading_engine(place)
        self._readers = ThreadPoolExecutor(2, "read")
        self._writer = ThreadPoolExecutor(1, "write")
        self._waiting: list[tuple[Callable[[Transaction], Any], str, asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}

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
                return query(Transaction(connection, time.time(), ""))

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

    def notify(self, topic: str) -> None:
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
                    await asyncio.wait_for(changed.wait(), deadline - time.monotonic())
                except TimeoutError:
                    return result

    async def _commit_waiting(self) -> None:
        # Changes that arrive during a commit share the next one, and so its fsync.
        while self._waiting:
            batch, self._waiting = self._waiting, []
            changes = [(change, traceparent) for change, traceparent, _ in batch]
            try:
                outcomes, topics = await asyncio.get_running_loop().run_in_executor(
                    self._writer, self._commit, changes
                )
            except Exception as error:
                outcomes, topics = [error] * len(batch), set()
            for (_, _, result), outcome in zip(batch, outcomes, strict=True):
                if result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)
            for topic in topics:
                self.notify(topic)

    def _commit(self, changes: list[tuple[Callable[[Transaction], Any], str]]) -> tuple[list[Any], set[str]]:
        outcomes: list[Any] = []
        topics: set[str] = set()
        with _failures_as_outages(), self._engine.begin() as connection:
            for change, traceparent in changes:
                transaction = Transaction(connection, time.time(), traceparent)
                try:
                    with connection.begin_nested():
                        outcome = change(transaction)
                    topics |= transaction.topics
                except sa.exc.OperationalError:
                    raise  # a full disk, say: SQLite may have rolled back the whole batch
                except Exception as error:
                    outcome = error
                outcomes.append(outcome)
        return outcomes, topics


@contextlib.contextmanager
def _failures_as_outages() -> Iterator[None]:
    """A full disk or a server that restarts will pass, so callers are told to try again."""
    try:
        yield
    except sa.exc.OperationalError as error:
        raise UnavailableError(f"The job manager cannot use its database: {cause_of(error)}.") from None
