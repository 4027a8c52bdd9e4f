"""Opens SQLite or PostgreSQL, and brings its tables up to date."""

import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from elastrain.errors import ConflictError, ElastrainError, InvalidInputError

NEWEST_REVISION = "0004"

_LOCK_KEY = 0x656C61737472  # "elastr"
_LOCK_PATIENCE_SECONDS = 3.0  # the server takes a moment to notice that the last holder was killed


def open_engine(place: Path | str) -> sa.Engine:
    """For the one writer. `place` is SQLite's file, or a postgresql:// URL."""
    engine = _sqlite(place) if isinstance(place, Path) else _postgresql(place, pool_size=1, max_overflow=0)
    if engine.name == "postgresql":
        sa.event.listen(engine, "connect", _become_the_only_writer)
    try:
        migrate(engine)
    except sa.exc.DatabaseError as error:
        shown = place if isinstance(place, Path) else engine.url.set(query={}).render_as_string()
        raise ElastrainError(f"{shown} cannot be opened: {cause_of(error)}.") from None
    return engine


def reading_engine(place: Path | str) -> sa.Engine:
    """Each of its transactions sees one moment. It works beside a running job manager."""
    return (
        _sqlite(place) if isinstance(place, Path) else _postgresql(place, isolation_level="REPEATABLE READ")
    )


def cause_of(error: sa.exc.DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0].rstrip(".")


def _sqlite(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))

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
        engine = sa.create_engine(address, pool_pre_ping=True, connect_args=timeouts, **options)
    except ImportError:
        raise ElastrainError(
            "PostgreSQL needs Elastrain's `postgres` extra: install `.[postgres]`."
        ) from None
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidInputError("--database: this is not a URL. Escape @, : and / in the password.") from None

    @sa.event.listens_for(engine, "before_cursor_execute", retval=True)
    def without_nul(_: object, cursor: object, statement: str, values: Any, *rest: object) -> tuple[str, Any]:
        if isinstance(values, dict):  # PostgreSQL's text cannot hold NUL
            values = {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in values.items()}
        return statement, values

    return engine


def _become_the_only_writer(connection: Any, _: object) -> None:
    """The lock belongs to the connection that writes, so after a restart of the server it is taken anew."""
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_LOCK_KEY]).fetchone()[0]:
        if time.monotonic() > deadline:
            connection.close()
            raise ConflictError("Another job manager is already using this database.")
        time.sleep(0.1)
    connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5")
    connection.commit()


def revision_of(connection: sa.Connection) -> str:
    """Empty for a new database."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "")


def migrate(engine: sa.Engine) -> None:
    with engine.begin() as connection:
        revision = revision_of(connection)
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
