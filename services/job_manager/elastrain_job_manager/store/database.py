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
from elastrain.errors import ElastrainError
from elastrain_job_manager.store.transaction import Transaction

T = TypeVar("T")

NEWEST_REVISION = "0004"


def open_engine(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # the driver's own transactions break savepoints and snapshots
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    try:
        migrate(engine)
    except sa.exc.DatabaseError as error:
        raise ElastrainError(f"{path} cannot be opened: {error.orig}.") from None
    return engine


def migrate(engine: sa.Engine) -> None:
    with engine.begin() as connection:
        revision = ""
        if sa.inspect(connection).has_table("alembic_version"):
            revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or ""
        if revision > NEWEST_REVISION:
            raise ElastrainError(
                f"The database has format {revision}, but this Elastrain reads up to {NEWEST_REVISION}. "
                "Upgrade Elastrain."
            )
        if revision < NEWEST_REVISION:
            from alembic import command, config

            settings = config.Config(attributes={"connection": connection})
            folder = Path(__file__).parent / "migrations"
            settings.set_main_option("script_location", str(folder).replace("%", "%%"))
            command.upgrade(settings, "head")


class Database:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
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

    async def read(self, query: Callable[[Transaction], T]) -> T:
        def run() -> T:
            with self._engine.connect() as connection:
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
        with self._engine.begin() as connection:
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
