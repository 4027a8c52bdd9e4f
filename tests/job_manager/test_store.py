import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from elastrain import ElastrainError
from elastrain.v1.folder_pb2 import FolderEntry
from elastrain_job_manager.files.log_store import LogStore
from elastrain_job_manager.files.outputs import merge_outputs
from elastrain_job_manager.records import UserRecord
from elastrain_job_manager.store import database, engines, schema


def test_the_migrations_build_the_schema(tmp_path):
    with engines.open_engine(tmp_path / "db").connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == engines.NEWEST_REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_a_newer_or_foreign_database_is_refused_and_left_alone(tmp_path):
    with engines.open_engine(tmp_path / "db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    (tmp_path / "notes").write_text("not a database" * 100)

    with pytest.raises(ElastrainError, match="format 9999"):
        engines.open_engine(tmp_path / "db")
    with pytest.raises(ElastrainError, match="cannot be opened"):
        engines.open_engine(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "not a database" * 100


def test_a_failed_change_takes_no_other_change_of_its_commit_with_it(tmp_path):
    def add(name):
        def change(tx):
            tx.save_user(UserRecord(name, False, None, 1.0, None))
            if name == "b":
                raise ValueError

        return change

    async def scenario():
        store = database.Database(tmp_path / "db")
        outcomes = await asyncio.gather(*(store.write(add(name)) for name in "abc"), return_exceptions=True)
        names = await store.read(lambda tx: [user.name for user in tx.users()])
        await store.close()
        return [type(outcome) for outcome in outcomes], names

    assert asyncio.run(scenario()) == ([type(None), ValueError, type(None)], ["a", "c"])


def test_log_chunks_may_repeat_or_overlap_but_leave_no_gap(tmp_path):
    logs = LogStore(tmp_path)
    sizes = [logs.append(1, 1, *chunk) for chunk in [(0, b"abc"), (0, b"abc"), (2, b"cde"), (9, b"lost")]]
    logs.append(1, 4, 0, b"next")

    assert sizes == [3, 3, 5, 5]
    assert [logs.read(1, [1, 2, 4], offset).data for offset in (1, 6, 9)] == [b"bcde", b"ext", b""]


def test_outputs_of_the_same_name_are_both_kept():
    merged = merge_outputs(
        [[FolderEntry(path="work/model", digest="1"), FolderEntry(path="output/model", digest="2")]]
    )
    assert {entry.path: entry.digest for entry in merged.entries} == {"model": "2", "workdir/model": "1"}
