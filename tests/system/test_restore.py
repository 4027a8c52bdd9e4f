"""What a restore keeps of the state that it replaces, and backups and restores that are cut off."""

import io
import itertools
import os
import pathlib
import shutil
import signal
import subprocess
import tarfile
import time

import pytest

from elastrain.base.errors import ConflictError
from elastrain.base.rpc import tls
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.scheduling_service_pb2 import Placement
from elastrain_job_manager.backup.create import back_up
from elastrain_job_manager.backup.partial_files import partial_file
from elastrain_job_manager.backup.restore import restore
from elastrain_job_manager.domain import lifecycle
from elastrain_job_manager.domain.records import JobRecord, NodeRecord, UserRecord
from elastrain_job_manager.store import engines, schema
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit.certificates import ensure_certificates
from elastrain_kit.restore_mark import refuse_if_half_restored
from tests.support.small_disk import SmallDisk
from tests.support.waiting import wait_for
from tests.system.test_backup import SmallState, rows_in


def in_database(folder, work):
    with engines.using(engines.open_engine(folder / "elastrain.db")) as engine, engine.begin() as connection:
        return work(Transaction(connection, time.time(), ""))


def set_tokens(folder, **hashes):
    for name, token_hash in hashes.items():
        in_database(folder, lambda tx: tx.save_user(UserRecord(name, False, None, 1.0, token_hash)))  # noqa: B023


def tokens_in(folder):
    return {user.name: user.token_hash for user in in_database(folder, Transaction.users)}


def replace_with(archive, folder, **options):
    return restore(io.BytesIO(archive), folder, "", replacing=True, **options)


@pytest.fixture
def state(tmp_path):
    made = SmallState(tmp_path / "home/cluster")
    made.engine.dispose()
    return made


def test_no_token_that_has_ended_works_again_after_a_restore(state):
    folder, oldest = state.folder, state.back_up()
    set_tokens(folder, alice="kept", bob="revoked", carol="leaked")
    (folder / "join-token").write_text("leaked")
    archive = state.back_up()
    set_tokens(folder, bob=None, carol="new")
    (folder / "join-token").write_text("new")

    assert replace_with(archive, folder).knows_revocations

    assert tokens_in(folder) == {"alice": "kept", "bob": None, "carol": "new"}
    assert (folder / "join-token").read_text() == "new"
    replace_with(oldest, folder)  # which has no bob
    replace_with(archive, folder)
    assert tokens_in(folder)["bob"] is None


def test_a_job_that_ran_after_the_backup_does_not_run_again_unasked(state):
    for _ in range(2):
        in_database(state.folder, lambda tx: tx.add_job(JobRecord("alice", JobSpec(), tx.now)))
    archive = state.back_up()
    in_database(state.folder, lambda tx: tx.run(schema.jobs.update().filter_by(id=3).values(started_at=1)))

    assert replace_with(archive, state.folder).jobs_held_back == [3]

    assert [row.state for row in rows_in(state.folder, schema.jobs)[2:]] == ["paused", "queued"]


def test_a_damaged_database_can_be_replaced(state):
    archive = state.back_up()
    (state.folder / "elastrain.db").write_bytes(b"damaged" * 1000)

    restored = replace_with(archive, state.folder)

    assert (restored.jobs, restored.knows_revocations) == (2, False)


def test_neither_the_events_of_a_restore_nor_later_jobs_get_ids_that_were_used(state):
    def start_a_job(tx):
        tx.save_node(NodeRecord("one", "", "", 1, [], True))
        tx.add_job(job := JobRecord("alice", JobSpec(), tx.now))
        with tx.changing(job):
            lifecycle.add_workers(job, [Placement(node="one")], "", tx.now)
        return job.id

    in_database(state.folder, start_a_job)
    archive, saved = state.back_up(), len(rows_in(state.folder, schema.events))
    in_database(state.folder, lambda tx: tx.run(schema.jobs.update().filter_by(id=2).values(id=5000)))
    in_database(state.folder, start_a_job)
    last_seen = rows_in(state.folder, schema.events)[-1].id

    replace_with(archive, state.folder)

    assert min(event.id for event in rows_in(state.folder, schema.events)[saved:]) > last_seen
    assert in_database(state.folder, start_a_job) > 5001


def test_a_restore_that_dies_at_any_rename_leaves_one_whole_state_or_a_refusal_to_start(state, tmp_path):
    set_tokens(state.folder, bob="revoked")
    archive = state.back_up()
    set_tokens(state.folder, bob=None, later="token")
    (state.folder / "logs/2/1.log").write_text("later")
    outcomes = []
    for moment in itertools.count():
        folder = shutil.copytree(state.folder.parent, tmp_path / str(moment)) / "cluster"
        if not dies_at_rename(moment, lambda: replace_with(archive, folder)):  # noqa: B023
            break
        try:
            refuse_if_half_restored(folder)
            outcomes.append(("later" in tokens_in(folder), (folder / "logs/2/1.log").read_text()))
        except ConflictError:
            outcomes.append("refused")
            with pytest.raises(ConflictError, match="has not finished"):
                back_up(folder, "", None, io.BytesIO())

        replace_with(archive, folder)

        refuse_if_half_restored(folder)
        assert tokens_in(folder) == {"alice": None, "bob": None}
        assert (folder / "logs/2/1.log").read_text() == "done"
        (old,) = [each for each in folder.glob("before_*") if (each / "logs/2/1.log").read_text() == "later"]
        assert "later" in tokens_in(old)
    assert set(outcomes) <= {(True, "later"), (False, "done"), "refused"}
    assert len(outcomes) > 8


def dies_at_rename(number, work):
    """Runs `work` in a process that is killed after that many renames."""
    if not (pid := os.fork()):
        rename, count = pathlib.Path.rename, itertools.count()

        def fatal(*arguments):
            if next(count) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(*arguments)

        pathlib.Path.rename = fatal
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def test_a_job_manager_does_not_start_on_half_a_restore(state, machine):
    archive = state.back_up()
    assert dies_at_rename(3, lambda: replace_with(archive, state.folder))

    assert "has not finished" in machine.cli("up", "--detach", "--port=0", code=1).stderr


def test_certificates_go_where_the_job_manager_reads_them(state, tmp_path, monkeypatch):
    authority = ensure_certificates(tmp_path / "old", []).read(tls.AUTHORITY_FILE)
    back_up(state.folder, "", tmp_path / "old", output := io.BytesIO())
    other = ensure_certificates(place := tmp_path / "new", []).read(tls.AUTHORITY_FILE)

    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        with pytest.raises(ConflictError, match="cannot be written"):
            replace_with(output.getvalue(), state.folder, tls_folder=place)
        replace_with(output.getvalue(), state.folder, tls_folder=tmp_path / "old")
    (aside,) = replace_with(output.getvalue(), state.folder, tls_folder=place).set_aside

    assert ensure_certificates(place, []).read(tls.AUTHORITY_FILE) == authority
    assert pathlib.Path(aside, "tls-dir", tls.AUTHORITY_FILE).read_bytes() == other
    assert not (state.folder / "tls").exists()


def test_a_backup_is_private_and_compressed_as_its_name_says(state, machine):
    with (machine.workdir / "piped.tar").open("wb") as file:
        os.fchmod(file.fileno(), 0o644)
        subprocess.run([machine.program, "backup", "-"], env=machine.env, stdout=file, check=True)
    for name in ("b.tar.gz", "b.tar.xz"):
        machine.cli("backup", name)
    assert "cannot be a .zip" in machine.cli("backup", "b.zip", code=2).stderr

    for name, mode in [("piped.tar", "r:"), ("b.tar.gz", "r:gz"), ("b.tar.xz", "r:xz")]:
        path = machine.workdir / name
        tarfile.open(path, mode).close()
        assert (path.stat().st_mode & 0o777, replace_with(path.read_bytes(), state.folder).jobs) == (0o600, 2)


def test_the_next_backup_removes_what_a_killed_one_left_and_nothing_of_a_living_one(state, machine):
    (scratch := machine.folder / "tmp").mkdir()
    machine.env["TMPDIR"] = str(scratch)
    os.mkfifo(stall := state.folder / "logs/2/9.log")
    machine.start("backup", machine.program, "backup", machine.workdir / "b.tar")
    wait_for(lambda: list(scratch.glob("*/elastrain.db")))
    machine.kill("backup")
    stall.unlink()
    (left,) = machine.workdir.iterdir()

    machine.cli("backup", "b.tar")
    assert (left.exists(), list(scratch.iterdir())) == (False, [])
    with partial_file(machine.workdir) as living, partial_file(machine.workdir):
        assert living.exists()


@pytest.mark.parametrize("place", ["file", "scratch"])
def test_a_backup_names_the_disk_that_is_full(state, machine, place):
    with SmallDisk(machine.folder / "small") as disk:
        file, scratch = (disk.path, machine.workdir) if place == "file" else (machine.workdir, disk.path)
        room = shutil.disk_usage(disk.view).free
        with (disk.view / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, room - 16 * 1024)
        command = [*disk.prefix, machine.program, "backup", file / "b.tar"]
        env = machine.env | {"TMPDIR": str(scratch)}

        result = subprocess.run(command, env=env, capture_output=True, text=True)

        (line,) = result.stderr.splitlines()
        assert (result.returncode, f"disk that holds {disk.path}" in line, "is full" in line) == (
            1,
            True,
            True,
        )
        assert [path.name for path in [*disk.view.iterdir(), *machine.workdir.iterdir()]] == ["filler"]
