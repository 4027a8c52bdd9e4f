"""`backup` and `restore`. test_faults.py also restores under a job that trains."""

import asyncio
import gzip
import io
import itertools
import shutil
import tarfile

import psycopg
import pytest

from elastrain.base.blobs.listing import digest_of
from elastrain.base.errors import ConflictError, InvalidInputError
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.worker_service_pb2 import Checkpoint
from elastrain_job_manager.backup import create
from elastrain_job_manager.backup.archive import unpack
from elastrain_job_manager.backup.restore import restore
from elastrain_job_manager.domain.records import JobRecord, State, UserRecord
from elastrain_job_manager.store import checkpoints, engines, schema
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction
from tests.support.cluster import log_of, running, succeeded
from tests.support.postgres import Postgres
from tests.support.waiting import is_running, wait_for


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


class SmallState:
    """A job manager's folder, with a running job and one that has ended."""

    def __init__(self, folder, url=""):
        self.folder, self.url, self._steps = folder, url, itertools.count(1)
        for name in ("blobs/jobs/1", "logs/2"):
            (folder / name).mkdir(parents=True)
        (folder / "logs/2/1.log").write_text("done")
        (folder / "signing-key").write_text("key")
        self.engine = engines.open_engine(url or folder / "elastrain.db")
        with self.engine.begin() as connection:
            tx = Transaction(connection, 0, "")
            tx.save_user(UserRecord("alice", False, None, 1.0, None))
            tx.add_job(JobRecord("alice", JobSpec(), 0, state=State.RUNNING))
            tx.add_job(JobRecord("alice", JobSpec(), 0, state=State.SUCCEEDED, ended_at=1))
        self.checkpoint()

    def checkpoint(self):
        """As the job manager does: the blob, then the row, then the deletion of what is no longer kept."""
        digest = digest_of(content := str(step := next(self._steps)).encode())
        (self.folder / "blobs/jobs/1" / digest).write_bytes(content)
        with self.engine.begin() as connection:
            saved = Checkpoint(step=step, manifest_digest=digest)
            tx = Transaction(connection, 0, "")
            unneeded = checkpoints.add(tx, tx.job(1), saved, [digest])
        for old in unneeded:
            (self.folder / "blobs/jobs/1" / old).unlink()

    def back_up(self):
        self.summary = create.back_up(self.folder, self.url, None, output := io.BytesIO())
        return output.getvalue()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def rows_in(folder, table):
    with (
        engines.using(engines.reading_engine(folder / "elastrain.db")) as engine,
        engine.connect() as connection,
    ):
        return connection.execute(table.select().order_by("id")).all()


@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_a_backup_holds_one_moment_while_checkpoints_are_replaced_and_files_expire(
    engine, request, tmp_path, monkeypatch
):
    url = request.getfixturevalue("postgres").new_database() if engine == "postgresql" else ""
    state, interruptions = SmallState(tmp_path / "cluster", url), iter(range(2))
    refuse_if_newer, copy_rows = engines.refuse_if_newer, create.copy_rows

    def just_after_the_moment(revision):
        if next(interruptions, None) is not None:
            state.checkpoint(), state.checkpoint()
        refuse_if_newer(revision)

    def before_the_rows_are_copied(*arguments):
        state.checkpoint(), state.checkpoint()
        shutil.rmtree(state.folder / "logs/2")
        with state.engine.begin() as connection:
            connection.execute(schema.jobs.update().filter_by(id=2).values(files_expired=True))
            Transaction(connection, 0, "").add_job(JobRecord("alice", JobSpec(), 0))
        (state.folder / "logs/3").mkdir()
        (state.folder / "logs/3/2.log").write_text("of a later job")
        copy_rows(*arguments)

    monkeypatch.setattr(engines, "refuse_if_newer", just_after_the_moment)
    monkeypatch.setattr(create, "copy_rows", before_the_rows_are_copied)
    unpack(io.BytesIO(state.back_up()), copy := tmp_path / "copy")

    assert state.summary == (2, [])
    saved = rows_in(copy, schema.checkpoints)
    assert [(copy / "blobs/jobs/1" / row.manifest_digest).read_text() for row in saved] == ["4", "5"]
    assert [row.files_expired for row in rows_in(copy, schema.jobs)] == [False, True]
    assert not (copy / "logs/3").exists()


def test_a_file_that_the_job_manager_lacks_is_named_and_the_rest_is_backed_up(tmp_path):
    state = SmallState(tmp_path / "cluster")
    (blob,) = (state.folder / "blobs/jobs/1").iterdir()
    blob.unlink()

    unpack(io.BytesIO(state.back_up()), tmp_path / "copy")

    assert state.summary.missing_files == [f"blobs/jobs/1/{blob.name}"]
    assert (tmp_path / "copy/logs/2/1.log").read_text() == "done"


def with_member(archive, name, kind=tarfile.REGTYPE):
    added = tarfile.TarInfo(name)
    added.type = kind
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as old,
        tarfile.open(None, "w", new := io.BytesIO()) as tar,
    ):
        first, *rest = old.getmembers()
        tar.addfile(first, old.extractfile(first))
        tar.addfile(added)
        for member in rest:
            tar.addfile(member, old.extractfile(member))
    return new.getvalue()


def test_a_damaged_backup_changes_nothing(tmp_path):
    state = SmallState(tmp_path / "cluster")
    good = state.back_up()
    state.engine.dispose()
    before = contents(tmp_path)

    for bad in [
        b"",
        b"not a backup" * 100,
        good[: len(good) // 2],
        good[: good.index(b"SHA256SUMS")],
        gzip.compress(good)[:3],
        gzip.compress(good)[:-200],
        good.replace(b"done", b"d0ne"),
        with_member(good, "../outside"),
        with_member(good, "logs/../../outside"),
        with_member(good, str(tmp_path / "outside")),
        with_member(good, "logs/2"),
        with_member(good, "logs/9", tarfile.SYMTYPE),
    ]:
        with pytest.raises(InvalidInputError, match="not a whole backup"):
            restore(io.BytesIO(bad), state.folder, "", replacing=True)
        assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_database_in_use_or_with_tables_is_never_overwritten(postgres, tmp_path):
    archive, url = SmallState(tmp_path / "source").back_up(), postgres.new_database()
    in_use = Database(url)
    asyncio.run(in_use.write(lambda tx: tx.save_user(UserRecord("bob", False, None, 1.0, "hash"))))

    with pytest.raises(ConflictError, match="Another job manager"):
        restore(io.BytesIO(archive), tmp_path / "target", url, replacing=True)
    asyncio.run(in_use.close())
    with pytest.raises(ConflictError, match="already has tables"):
        restore(io.BytesIO(archive), tmp_path / "target", url, replacing=False)
    (aside,) = restore(io.BytesIO(archive), tmp_path / "target", url, replacing=True).set_aside

    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT name FROM users").fetchall() == [("alice",)]
        assert connection.execute(f"SELECT name FROM {aside.split()[-1]}.users").fetchall() == [("bob",)]


@pytest.mark.slow
def test_a_running_cluster_goes_back_to_its_backup_and_its_node_follows(postgres, machine):
    """From PostgreSQL into SQLite, with TLS. The node is never restarted."""
    machine.cli("certificates", machine.home / "cluster/tls")
    machine.env["ELASTRAIN_DATABASE_URL"] = postgres.new_database()
    machine.serve("gpu-expander", nats=False)
    machine.join("one", "--slots", "2", "--no-isolate-users")
    alice, _ = machine.new_user()
    (machine.workdir / "input").write_text("uploaded")
    done = machine.submit("cat input | tee output", alice)
    succeeded(done)
    long = machine.submit('dirname "${ELASTRAIN_WORKER_DIR##*-}"; exec sleep 600', alice, retries=1)
    pids = [running(long).workers[0].pid]
    first = wait_for(lambda: log_of(long))

    machine.cli("backup", "backup.tar")

    assert (machine.workdir / "backup.tar").stat().st_mode & 0o077 == 0
    assert "--replace" in machine.cli("backup", "backup.tar", code=1).stderr
    assert "already using" in machine.cli("restore", "backup.tar", "--replace", code=1).stderr
    later = machine.submit("exec sleep 600", alice)
    pids.append(running(later).workers[0].pid)
    machine.kill("job-manager")
    del machine.env["ELASTRAIN_DATABASE_URL"]
    assert "--replace" in machine.cli("restore", "backup.tar", code=1).stderr

    archive = (machine.workdir / "backup.tar").read_bytes()
    machine.cli("restore", "-", "--replace", input=archive, text=False)
    machine.start("job-manager")

    wait_for(lambda: not any(map(is_running, pids)))
    assert [job.id for job in alice.jobs()] == [long.id, done.id]
    assert log_of(done) == "uploaded"
    assert [path.read_text() for path in done.download_outputs(machine.folder / "out")] == ["uploaded"]
    second = wait_for(lambda: log_of(long).partition("from the top.")[2].strip())
    assert int(second) > int(first) + 1  # the later job's worker had the id after the first
    newest = machine.submit("true", alice)
    assert int(succeeded(newest).id) > int(later.id)
    assert list(machine.home.glob("cluster/before_restore_*/signing-key"))


def test_a_backup_needs_a_cluster_and_leaves_no_file_behind(machine):
    assert "No job manager keeps its state" in machine.cli("backup", "backup.tar", code=1).stderr
    assert "Cannot read" in machine.cli("restore", "backup.tar", code=2).stderr
    assert list(machine.workdir.iterdir()) == []
