import asyncio
import re
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.exc import IntegrityError

from elastrain import ElastrainError
from elastrain.base.errors import UnavailableError
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.worker_service_pb2 import Checkpoint
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, UserRecord, WorkerRecord, WorkerState
from elastrain_job_manager.domain.reports import Row
from elastrain_job_manager.store import (
    checkpoints,
    database,
    engines,
    history,
    idle_spans,
    leases,
    metric_rows,
    schema,
)
from elastrain_job_manager.store.files.log_store import LogStore
from elastrain_job_manager.store.transaction import Transaction
from tests.support.postgres import Postgres


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def place(request, tmp_path):
    return (
        tmp_path / "db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )


@pytest.fixture
def tx(place):
    with engines.using(engines.open_engine(place)) as engine, engine.begin() as connection:
        tx = Transaction(connection, 1_900_000_000.123456, "")
        tx.save_user(user("alice"))
        tx.save_node(
            NodeRecord("one", "instance", "host", 4, [Device(id="one/slot0")], True, memory_bytes=2**40)
        )
        yield tx


def user(name):
    return UserRecord(name, False, None, 1.0, None)


def add_job(tx, name="", **fields):
    tx.add_job(job := JobRecord("alice", JobSpec(display_name=name), tx.now, **fields))
    return job


def test_the_migrations_build_the_schema(place):
    assert {history.points, leases.applied_plans} <= set(schema.metadata.tables.values())
    with engines.using(engines.open_engine(place)) as engine, engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == engines.NEWEST_REVISION
        assert compare_metadata(context, schema.metadata) == []
    scripts = ScriptDirectory(Path(engines.__file__).parent / "migrations")
    assert scripts.get_current_head() == engines.NEWEST_REVISION


def test_a_newer_database_is_refused_and_left_alone(place):
    with engines.using(engines.open_engine(place)) as engine, engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")

    for _ in range(2):
        with pytest.raises(ElastrainError, match="format 9999"):
            engines.open_engine(place)


def test_a_foreign_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("not a database" * 100)

    with pytest.raises(ElastrainError, match="cannot be opened"):
        engines.open_engine(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "not a database" * 100


def test_a_job_and_its_workers_come_back_as_they_were_stored(tx):
    job = add_job(tx, "näme", metrics={"loss": "nan"}, peak_bytes=2**40, step=2**33)
    with tx.changing(job):
        job.held_since, job.restart = tx.now, {"since": 1.5}
        job.workers.append(WorkerRecord("one", ["one/slot0"], 2**36, 0, WorkerState.RUNNING, tx.now))
        job.announce(Event.TYPE_JOB_CHANGED, "It is running.")

    assert [tx.job(job.id)] == tx.holding_jobs() == tx.jobs_on("one") == tx.scheduled_jobs() == [job]
    assert tx.job_id_of_worker(job.chief.id) == job.id
    assert tx.job_id_of_worker(2**40) is None
    assert (tx.count_jobs_by_state(), tx.count_unended_jobs("alice")) == ({"queued": 1}, 1)
    assert tx.node("one").memory_bytes == 2**40
    (waiting,) = tx.unpublished_events(10)
    tx.mark_published([waiting.event.id])
    assert (tx.count_unpublished_events(), tx.page_of_events(0, 10, job.id)) == (0, [waiting.event])


def test_text_is_neither_a_pattern_nor_sorted_by_locale_and_may_hold_nul(tx):
    jobs = [add_job(tx, name) for name in ("a%b", "axb", "A%b")]
    for name in ("Bob", "a-z"):
        tx.save_user(user(name))

    assert tx.page_of_jobs(None, 10, "alice", True, prefix="a%") == jobs[:1]
    assert [each.name for each in tx.users()] == ["Bob", "a-z", "alice"]
    assert tx.job(add_job(tx, error_output="a\0b").id).error_output in ("a\0b", "a\ufffdb")
    assert tx.user("no\0body") is None


def test_the_newest_two_checkpoints_are_kept_with_the_blobs_that_they_share(tx):
    job = add_job(tx)

    freed = [checkpoints.add(tx, job, Checkpoint(manifest_digest=name), [name, "shared"]) for name in "abbc"]

    assert freed == [set(), set(), set(), {"a", "shared"}]
    assert [each.manifest_digest for each in checkpoints.of_run(tx, job.id, 1)] == ["c", "b"]
    assert checkpoints.digests_of_job(tx, job.id) == {"b", "c", "shared"}


def test_a_reader_sees_one_moment(place):
    with (
        engines.using(engines.open_engine(place)) as writer,
        engines.using(engines.reading_engine(place)) as reader,
        reader.connect() as moment,
    ):
        assert Transaction(moment, 0, "").users() == []
        with writer.begin() as connection:
            Transaction(connection, 0, "").save_user(user("alice"))
        assert Transaction(moment, 0, "").users() == []
        moment.rollback()
        assert Transaction(moment, 0, "").users() == [user("alice")]


@pytest.mark.slow
def test_a_wrong_password_is_named_and_not_shown(postgres):
    url = re.sub(r":\w+@", ":guessed@", postgres.url())

    with pytest.raises(ElastrainError, match="password authentication failed") as refusal:
        engines.open_engine(url)
    assert "guessed" not in str(refusal.value)


@pytest.mark.slow
def test_a_writer_that_lost_its_lock_in_a_restart_writes_again_only_once_it_has_it_back(postgres):
    url = postgres.new_database()

    async def scenario():
        first = database.Database(url)
        postgres.kill()
        with pytest.raises(UnavailableError):
            await first.write(lambda tx: tx.save_user(user("a")))
        postgres.start()
        second = database.Database(url)
        with pytest.raises(UnavailableError, match="lock"):
            await first.write(lambda tx: tx.save_user(user("b")))
        await second.close()
        await first.write(lambda tx: tx.save_user(user("c")))
        assert await first.read(Transaction.users) == [user("c")]
        await first.close()

    asyncio.run(scenario())


def test_a_failed_change_takes_no_other_change_of_its_commit_with_it(place):
    def add(name):
        def change(tx):
            tx.save_user(user(name))
            if name == "b":
                raise ValueError
            if name == "c":
                tx.add_job(JobRecord("nobody", JobSpec(), 0))

        return change

    async def scenario():
        store = database.Database(place)
        outcomes = await asyncio.gather(*(store.write(add(name)) for name in "abcd"), return_exceptions=True)
        names = await store.read(lambda tx: [each.name for each in tx.users()])
        await store.close()
        return [type(outcome) for outcome in outcomes], names

    assert asyncio.run(scenario()) == ([type(None), ValueError, IntegrityError, type(None)], ["a", "d"])


def test_log_chunks_may_repeat_or_overlap_but_leave_no_gap(tmp_path):
    logs = LogStore(tmp_path)
    sizes = [logs.append(1, 1, *chunk) for chunk in [(0, b"abc"), (0, b"abc"), (2, b"cde"), (9, b"lost")]]
    logs.append(1, 4, 0, b"next")

    assert sizes == [3, 3, 5, 5]
    assert [logs.read(1, [1, 2, 4], offset).data for offset in (1, 6, 9)] == [b"bcde", b"ext", b""]


def test_thinning_keeps_a_rare_metric_and_the_last_row(tx):
    job = add_job(tx, report_count=1003)
    rows = [Row(step, {"loss": "1"}) for step in range(1000)] + [Row(n, {"val": "1"}) for n in (5, 6, 7)]
    metric_rows.add(tx, job, 1, rows)

    kept = metric_rows.thinned(tx, job, 100)

    assert [row.step for row in kept if "val" in row.metrics] == [5, 6, 7]
    assert (len(kept) in range(80, 104), kept[-1].step) == (True, 999)


def test_a_workers_idle_spans_grow_and_never_overlap(tx):
    with tx.changing(add_job(tx)) as job:
        job.workers.append(worker := WorkerRecord("one", ["one/slot0"], 0, 0, WorkerState.RUNNING, 0))
    for since, tx.now in [(10, 20), (10.5, 30), (50, 60), (49, 70)]:
        idle_spans.extend(tx, worker.id, since)

    assert sorted(idle_spans.between(tx, 0, 100)[worker.id]) == [(10, 30), (50, 70)]
