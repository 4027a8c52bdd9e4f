"""Opens SQLite or PostgreSQL, and brings its tables up to date."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from elastrain.base.errors import ConflictError, ElastrainError, InvalidInputError, UnavailableError
from elastrain_job_manager.store import sealing
from elastrain_job_manager.store.secrets_key import NO_KEYS, Keyring

NEWEST_REVISION = "0007"

_READ_ONLY = "25006"
_LOCK_KEY = 0x656C61737472  # "elastr"
_LOCK_PATIENCE_SECONDS = 3.0  # the server takes a moment to notice that the last holder was killed


def open_engine(place: Path | str, keyring: Keyring = NO_KEYS) -> sa.Engine:
    """For the job manager, with its tables up to date. `place` is SQLite's file, or a postgresql:// URL."""
    engine = writing_engine(place)
    try:
        with _failures_named(engine):
            seal_old_secrets(engine, keyring)
            with engine.begin() as connection:
                migrate(connection)
    except ElastrainError:
        engine.dispose()
        raise
    return engine


def seal_old_secrets(engine: sa.Engine, keyring: Keyring) -> None:
    with engine.connect() as connection:
        revision = revision_of(connection)
    if revision and revision <= sealing.LAST_CLEAR_REVISION:
        sealing.seal_and_scrub(engine, keyring)


def writing_engine(place: Path | str) -> sa.Engine:
    """For the one writer. The lock on SQLite is that of its folder."""
    if isinstance(place, Path):
        return _sqlite(place)
    engine, has_had_the_lock = _postgresql(place, pool_size=1, max_overflow=0), False

    @sa.event.listens_for(engine, "connect")
    def become_the_only_writer(connection: Any, _: object) -> None:
        nonlocal has_had_the_lock
        if connection.execute("SHOW transaction_read_only").fetchone()[0] == "on":
            connection.close()  # the next one may reach the server that has taken over
            raise UnavailableError("The job manager cannot use its database: it is read-only.")
        if _take_lock(connection):
            has_had_the_lock = True
        elif has_had_the_lock:  # most likely its own last connection, which the server has yet to give up
            raise UnavailableError(
                "The job manager cannot use its database: another connection has the lock."
            )
        else:
            raise ConflictError("Another job manager is already using this database.")

    return engine


def reading_engine(place: Path | str) -> sa.Engine:
    """Each of its transactions sees one moment. It works beside a running job manager."""
    return (
        _sqlite(place) if isinstance(place, Path) else _postgresql(place, isolation_level="REPEATABLE READ")
    )


@contextlib.contextmanager
def using(engine: sa.Engine) -> Iterator[sa.Engine]:
    """For a command, which ends on the first failure."""
    try:
        with _failures_named(engine):
            yield engine
    finally:
        engine.dispose()


@contextlib.contextmanager
def _failures_named(engine: sa.Engine) -> Iterator[None]:
    try:
        yield
    except sa.exc.DatabaseError as error:
        shown = engine.url.set(drivername=engine.name, query={}).render_as_string()
        shown = str(engine.url.database) if engine.name == "sqlite" else shown
        if engine.name == "sqlite" and _is_full(place := Path(shown).parent):
            raise ElastrainError(f"The disk that holds {place} is full. Make room there.") from None
        raise ElastrainError(f"{shown} cannot be opened: {cause_of(error)}.") from None


def _is_full(folder: Path) -> bool:
    """SQLite often calls that an I/O error."""
    return folder.is_dir() and shutil.disk_usage(folder).free < 1024**2


def cause_of(error: sa.exc.DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0].rstrip(".")


def is_read_only(error: BaseException | None) -> bool:
    return getattr(error, "sqlstate", None) == _READ_ONLY


def is_outage(error: Exception) -> bool:
    """A full disk, a server that restarts, or one that is read-only during a failover. These pass."""
    return isinstance(error, sa.exc.OperationalError) or (
        isinstance(error, sa.exc.DBAPIError) and (error.connection_invalidated or is_read_only(error.orig))
    )


def _sqlite(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # the driver's own transactions break savepoints and snapshots
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _postgresql(url: str, **options: Any) -> sa.Engine:
    if not url.startswith(("postgresql://", "postgres://")):
        raise InvalidInputError("--database: write postgresql://USER:PASSWORD@HOST/NAME, or leave it out.")
    # Without these, a peer that vanished would hold a call, or the writer's lock, for a quarter of an hour.
    timeouts = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "keepalives_idle": 10}
    try:
        address = sa.make_url(url).set(drivername="postgresql+psycopg")
        engine = sa.create_engine(
            address, pool_pre_ping=True, hide_parameters=True, connect_args=timeouts, **options
        )
    except ImportError:
        raise ElastrainError(
            "PostgreSQL needs Elastrain's `postgres` extra: install `.[postgres]`."
        ) from None
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidInputError("--database: this is not a URL. Escape @, : and / in the password.") from None

    @sa.event.listens_for(engine, "connect", insert=True)
    def require_utf8(connection: Any, _: object) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise ElastrainError(
                f"The database has the encoding {encoding}, which cannot hold every job's text. Make one "
                "with `createdb --encoding UTF8 --template template0`."
            )

    @sa.event.listens_for(engine, "handle_error")
    def leave_a_read_only_server(context: sa.engine.ExceptionContext) -> None:
        if is_read_only(context.original_exception):
            context.is_disconnect = True

    @sa.event.listens_for(engine, "before_cursor_execute", retval=True)
    def without_nul(_: object, cursor: object, statement: str, values: Any, *rest: object) -> tuple[str, Any]:
        return statement, _without_nul(values)

    return engine


def _without_nul(values: Any) -> Any:
    """PostgreSQL's text cannot hold NUL. `values` are one row's, or a list of those."""
    if isinstance(values, dict):
        return {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in values.items()}
    return [_without_nul(row) for row in values] if isinstance(values, list) else values


def _take_lock(connection: Any) -> bool:
    """The lock belongs to the connection that writes, so after a restart of the server it is taken anew."""
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_LOCK_KEY]).fetchone()[0]:
        if time.monotonic() > deadline:
            connection.close()
            return False
        time.sleep(0.1)
    connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5")
    connection.commit()
    return True


def revision_of(connection: sa.Connection) -> str:
    """Empty for a new database."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "")


def refuse_if_newer(revision: str) -> None:
    if revision > NEWEST_REVISION:
        raise ElastrainError(
            f"The database has format {revision}, but this Elastrain reads up to {NEWEST_REVISION}. "
            "Upgrade Elastrain."
        )


def migrate(connection: sa.Connection, to_revision: str = NEWEST_REVISION) -> None:
    refuse_if_newer(revision := revision_of(connection))
    if revision < to_revision:
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        folder = Path(__file__).parent / "migrations"
        settings.set_main_option("script_location", str(folder).replace("%", "%%"))
        command.upgrade(settings, to_revision)
