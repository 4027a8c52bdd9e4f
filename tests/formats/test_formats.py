"""What each release stored must open. scripts/make_format_fixture.py writes the fixtures."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elastrain import ElastrainError
from elastrain.base import home
from elastrain_job_manager.backup import archive
from elastrain_job_manager.store.engines import NEWEST_REVISION
from elastrain_runtime.core.checkpoints import manifest
from scripts.make_format_fixture import machine as this_machine
from tests.support.cluster import log_of, until
from tests.support.postgres import Postgres
from tests.support.tools import ROOT

HERE = Path(__file__).parent
FIXTURES = sorted(HERE.glob("database-*"))
RELEASED_PROTOS = HERE / "released-protos.binpb"
each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)


def expected_of(fixture):
    return json.loads((fixture / "expected.json").read_text())


def assert_is_whole(machine, expected):
    """Returns alice's jobs by name."""
    alice = machine.client(expected["token"])
    assert (alice.whoami().quota, alice.whoami().weight) == (3, 2)
    found = [{name: getattr(job, name) for name in expected["jobs"][0]} for job in alice.jobs()]
    assert found == expected["jobs"]
    jobs = {job["name"]: alice.job(job["id"]) for job in found}
    assert [event.message for event in alice.events(jobs["done"].id)] == expected["events"]
    assert (log_of(jobs["done"]), log_of(jobs["failed"])) == ("héllo\n", "sorry\n")
    assert [path.read_text() for path in jobs["done"].download_outputs(machine.workdir)] == ["made\n"]
    assert jobs["waiting"].status().spec["gpu_types"] == ["H100"]
    return jobs


def test_the_newest_formats_have_a_fixture():
    assert FIXTURES[0].name == "database-0001-checkpoint-1"
    assert HERE / f"database-{NEWEST_REVISION}-checkpoint-{manifest.FORMAT}" in FIXTURES


@each_fixture
def test_a_login_is_read(fixture, monkeypatch):
    monkeypatch.setenv("ELASTRAIN_HOME", str(fixture / "home"))
    token = (fixture / "home/cluster/admin-token").read_text().strip()

    assert home.saved_login() == (expected_of(fixture)["address"], token)


@pytest.mark.slow
@each_fixture
def test_a_cluster_opens_and_its_paused_job_ends_on_the_recorded_hash(fixture, machine):
    expected = expected_of(fixture)
    shutil.copytree(fixture / "home", machine.home)
    machine.up("--slots", "1", "--slot-memory", "2GiB", "--no-nats", "--keep-files", "forever")
    job = assert_is_whole(machine, expected)["paused"]

    assert [path.suffix for path in job.download_checkpoint(machine.folder / "weights")] == [".npz"]

    job.resume()
    status = until(job, lambda status: status.ended or status.held, 300)

    log = log_of(job)
    assert "passing over" not in log  # it checks every blob before it compares fingerprints
    if expected["machine"] != this_machine() and status.held:
        assert re.search("(TensorFlow|Keras|NumPy|the device) was .* and is now", status.reason), log
        return
    (paused_at,) = [each["step"] for each in expected["jobs"] if each["name"] == "paused"]
    assert f"resuming at step {paused_at}." in log, log
    assert status.weights_sha256 == expected["weights_sha256"]
    files = {path.name: path.read_text() for path in job.download_outputs(machine.folder / "outputs")}
    assert [row.split(",")[0] for row in files["epochs.csv"].splitlines()] == ["epoch", *"012345"]


@pytest.mark.slow
@each_fixture
def test_a_backup_of_it_restores_into_postgresql(fixture, machine):
    archive = fixture / "backup.tar.gz"
    if not archive.exists():
        old = shutil.copytree(fixture / "home", machine.folder / "old")
        machine.cli("backup", archive := machine.folder / "backup.tar", env={"ELASTRAIN_HOME": str(old)})
        database = "cluster/elastrain.db"
        assert (old / database).read_bytes() == (fixture / "home" / database).read_bytes()

    with Postgres() as postgres:
        machine.env |= {"ELASTRAIN_DATABASE_URL": postgres.new_database(), "ELASTRAIN_KEEP_FILES": "forever"}
        machine.cli("restore", archive)
        machine.serve(nats=False)

        assert_is_whole(machine, expected_of(fixture))


def test_a_newer_login_or_backup_is_refused_by_name(tmp_path, monkeypatch):
    home.write_private(home.home() / "login.json", json.dumps({"format": home.LOGIN_FORMAT + 1}))
    with monkeypatch.context() as later, (tmp_path / "backup").open("wb") as file:
        later.setattr(archive, "FORMAT", 99)
        archive.ArchiveWriter(file).finish()

    with pytest.raises(ElastrainError, match="newer Elastrain"):
        home.saved_login()
    with pytest.raises(ElastrainError, match=r"format 99.*Upgrade"), (tmp_path / "backup").open("rb") as file:
        archive.unpack(file, tmp_path)


def test_a_newer_checkpoint_is_refused_by_name():
    with pytest.raises(manifest.NewerFormat, match="format 99"):
        manifest.decoded(b'{"format": 99}')


def test_the_protos_only_add_to_the_released_ones(tmp_path):
    def breaking(folder):
        command = [Path(sys.executable).with_name("buf"), "breaking", "--against", RELEASED_PROTOS]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "elastrain/v1/folder.proto"
    proto.write_text(proto.read_text().replace("string digest", "bytes digest"))

    assert (breaking(ROOT).returncode, breaking(ROOT).stdout) == (0, "")
    assert "digest" in breaking(tmp_path).stdout
