"""No secret is stored or sent in the clear, and a token opens nothing once it has ended."""

import base64
import io
import os
import shutil
import sqlite3
import tarfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from elastrain.base.errors import AuthenticationError, ConflictError, PermissionDeniedError
from elastrain.base.rpc import tls
from elastrain.base.rpc.connection import Connection
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.node_service_pb2 import RegisterNodeRequest, WaitAssignmentsRequest
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_job_manager.backup.create import back_up, copy_rows
from elastrain_job_manager.backup.restore import restore
from elastrain_job_manager.store import engines
from elastrain_job_manager.store.secrets_key import keyring_of
from tests.services.planner.test_providers import plan_flags
from tests.support.cluster import Cluster, log_of, running, succeeded
from tests.support.postgres import Postgres
from tests.support.tools import ROOT
from tests.support.waiting import wait_for

SECRET = "correct-horse-battery-staple"
SHOW_IT_IS_THERE = 'echo "$KEY"; test "${#KEY}" = 28'


def files_with(secret, *places):
    """As it is, or merely encoded."""
    raw = secret.encode()
    forms = [raw, raw.hex().encode(), *(base64.b64encode(raw[skip:])[:20] for skip in range(3))]
    found = []
    # Unlike `rglob`, `os.walk` passes over a folder that a node removes meanwhile.
    inside = [Path(folder, name) for place in places for folder, _, names in os.walk(place) for name in names]
    for path in [*places, *inside]:
        try:
            content = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:
            continue
        if any(form in content for form in forms):
            found.append(path.name)
    return found


@pytest.mark.slow
def test_a_secret_reaches_its_job_and_no_file_and_a_restore_says_when_it_lacks_the_key(
    machine, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEY", SECRET)
    flags = ["--slots", "1", "--no-nats"]
    machine.env["ELASTRAIN_TLS_DIR"] = str(tmp_path / "tls")
    machine.up(*flags)
    _, token = machine.new_user()
    done = machine.submit(SHOW_IT_IS_THERE, secrets=["KEY"])
    succeeded(done)
    blocker = machine.submit("exec sleep 600", secrets=["KEY"])
    running(blocker)
    waiting = machine.submit(SHOW_IT_IS_THERE, secrets=["KEY"])

    archive = tmp_path / "backup.tar"
    assert "secrets-key" in machine.cli("backup", archive).stderr
    # What a job has printed lies unmasked in its worker's folder, until the node has removed that.
    wait_for(lambda: files_with(SECRET, machine.home / "cluster", archive) == [])
    key = machine.home / "secrets-key"
    credentials = [key, machine.home / "cluster/signing-key", *machine.home.glob("cluster/*-token")]
    private_keys = [path.read_text().splitlines()[1] for path in tmp_path.glob("tls/*-key.pem")]
    assert (len(credentials), len(private_keys)) == (5, 2)
    for secret in [token, *(path.read_text().strip() for path in credentials), *private_keys]:
        assert files_with(tls.secret_of(secret), archive, machine.home / "cluster/cluster.log") == []
    assert files_with(key.read_text().strip(), machine.home) == ["secrets-key"]
    machine.cancel_everything()
    machine.cli("down")
    assert files_with(SECRET, machine.home) == []

    (tmp_path / "new").mkdir()
    with Cluster(tmp_path / "new") as new:
        new.env["ELASTRAIN_TLS_DIR"] = str(tmp_path / "new/tls")
        said = new.cli("restore", archive).stderr
        assert "lacks the secrets key" in said
        assert f" {waiting.id}.\n" in said.partition("cannot be read:")[2]
        new.up(*flags)
        assert log_of(new.admin.job(done.id)) == "*" * len(SECRET) + "\n"
        assert new.admin.job(waiting.id).status().state == "paused"
        with pytest.raises(ConflictError, match="key that the job manager lacks"):
            new.admin.job(waiting.id).resume()
        new.cli("down")

        assert "warning" not in new.cli("restore", archive, "--replace", "--key", key).stderr
        new.up(*flags)
        assert new.client(token).whoami().name == "user1"
        admin = new.client(machine.token("admin"))
        if not admin.job(blocker.id).status().ended:
            admin.job(blocker.id).cancel()
        succeeded(admin.job(waiting.id))
        wait_for(lambda: files_with(SECRET, new.home / "cluster") == [])


@pytest.fixture
def old_cluster(tmp_path):
    """As 0.2 leaves it when it is killed: a secret in a row and in the log, and an old one in free pages."""
    fixture = ROOT / "tests/formats/database-0004-checkpoint-2/home/cluster"
    folder = shutil.copytree(fixture, tmp_path / "running/cluster")
    with closing(sqlite3.connect(folder / "elastrain.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA secure_delete=OFF")
        for secrets in [{"OLD": "forgotten-long-ago-" * 2000}, {"KEY": SECRET}]:
            database.execute("PRAGMA wal_checkpoint")
            spec = JobSpec(argv=["true"], secrets=secrets).SerializeToString()
            database.execute("UPDATE jobs SET spec = ? WHERE state = 'queued'", [spec])
        killed = shutil.copytree(folder, tmp_path / "killed/cluster")
    assert "elastrain.db" in files_with("forgotten-long-ago", killed)
    assert "elastrain.db-wal" in files_with(SECRET, killed)
    return killed


def queued_secrets(folder):
    with closing(sqlite3.connect(folder / "elastrain.db")) as database:
        (spec,) = database.execute("SELECT spec FROM jobs WHERE state = 'queued'").fetchone()
    return dict(keyring_of(folder).opened(JobSpec.FromString(spec)).secrets)


def test_an_upgrade_leaves_no_old_secret_in_the_database_its_free_pages_or_its_log(old_cluster):
    with engines.using(engines.open_engine(old_cluster / "elastrain.db", keyring_of(old_cluster))):
        assert files_with(SECRET, old_cluster) == files_with("forgotten-long-ago", old_cluster) == []
    assert queued_secrets(old_cluster) == {"KEY": SECRET}


def test_neither_a_backup_of_an_old_cluster_nor_what_a_restore_sets_aside_has_its_secrets(old_cluster):
    back_up(old_cluster, "", None, archive := io.BytesIO())
    assert SECRET.encode() not in archive.getvalue()
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert {"signing-key.sealed", "admin-token.sealed"} <= set(tar.getnames())

    restore(io.BytesIO(archive.getvalue()), old_cluster, "", replacing=True)

    assert files_with(SECRET, old_cluster) == files_with("forgotten-long-ago", old_cluster) == []
    assert queued_secrets(old_cluster) == {"KEY": SECRET}


@pytest.mark.slow
def test_an_upgrade_leaves_no_old_secret_in_the_tables_of_postgresql(tmp_path):
    with Postgres() as postgres:
        url = postgres.new_database()
        old = ROOT / "tests/formats/database-0004-checkpoint-2/home/cluster/elastrain.db"
        with (
            engines.using(engines.reading_engine(Path(shutil.copy(old, tmp_path)))) as source,
            engines.using(engines.writing_engine(url)) as server,
            source.connect() as rows,
            server.begin() as target,
        ):
            engines.migrate(target, "0004")
            copy_rows(rows, target)
            spec = JobSpec(secrets={"KEY": SECRET}).SerializeToString()
            target.exec_driver_sql("UPDATE jobs SET spec = %(spec)s WHERE state = 'queued'", {"spec": spec})
            target.exec_driver_sql("ANALYZE jobs; CHECKPOINT")
        assert files_with(SECRET, postgres.folder / "data/base")

        with engines.using(engines.open_engine(url, keyring_of(tmp_path / "cluster"))) as server:
            with server.begin() as connection:
                connection.exec_driver_sql("CHECKPOINT")
            assert files_with(SECRET, postgres.folder / "data/base") == []


@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_a_followed_log_ends_with_its_token(cluster, end):
    alice, _ = cluster.new_user()
    name = alice.whoami().name
    lines = cluster.submit("echo first; exec sleep 600", alice).logs(follow=True)
    assert next(lines) == b"first\n"
    ending = {"revoked": cluster.admin.revoke_user, "expired": lambda name: cluster.admin.set_expiry(name, 1)}
    (admin := threading.Thread(target=ending[end], args=[name])).start()

    with pytest.raises(AuthenticationError, match=end):
        next(lines)
    admin.join()


CLOUD = """
launch: echo "$ELASTRAIN_JOIN_TOKEN" > new; mv new "vms/$ELASTRAIN_LEASE"
list: ls vms
release: rm -f "vms/$ELASTRAIN_LEASE"
list_interval: 200ms
"""


@pytest.mark.slow
def test_a_leased_vm_gets_a_token_for_its_lease_alone_and_only_jobs_whose_owners_allow_it(machine):
    (vms := machine.folder / "vms").mkdir()
    (provider := machine.folder / "cloud.yaml").write_text(CLOUD + "address: 192.0.2.1:7410\n")
    assert "without TLS" in machine.cli("up", "-d", "--port=0", "--provider", provider, code=2).stderr
    provider.write_text(CLOUD)
    machine.up("--slots", "0", "--no-nats", "--provider", provider)
    alice, _ = machine.new_user()
    private = machine.submit("true", alice, time_limit="1h")
    allowed = machine.submit("true", alice, time_limit="1h", allow_cloud=True)

    result = machine.cli("plan", "--queue", *plan_flags(machine, "")[2:], "--yes")

    assert f"Job {private.id}: left out" in result.stderr
    assert [task["job"] for task in machine.json("leases", "show", "1")["tasks"]] == [allowed.id]
    (vm,) = wait_for(lambda: list(vms.iterdir()))
    token = vm.read_text().strip()
    assert machine.token("join") not in token
    with closing(Connection(machine.address, token)) as connection:
        node = NodeServiceStub(connection.channel)
        with pytest.raises(PermissionDeniedError, match="one leased VM"):
            node.RegisterNode(RegisterNodeRequest(node={"id": "other"}))
        node_token = node.RegisterNode(RegisterNodeRequest(node={"id": vm.name})).token

        assert "still being applied" in machine.cli("down", code=1).stderr
        machine.cli("leases", "cancel", "1")

        with pytest.raises(AuthenticationError):
            node.RegisterNode(RegisterNodeRequest(node={"id": vm.name}))
        connection.token = node_token
        with pytest.raises(AuthenticationError):
            node.WaitAssignments(WaitAssignmentsRequest())
