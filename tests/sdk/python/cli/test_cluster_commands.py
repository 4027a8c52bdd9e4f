import json
import os
import signal
import socket

import psutil
import pytest

from tests.support.cluster import log_of, running, succeeded
from tests.support.tools import free_port, require
from tests.support.waiting import is_running, wait_for


def test_users_are_added_changed_logged_in_and_revoked(cluster, tmp_path):
    token = cluster.cli("users", "add", "dana", "--quota", "2", "--weight", "3").stdout.removesuffix("\n")
    as_dana = {"ELASTRAIN_HOME": str(tmp_path / "dana")}
    cluster.cli("login", cluster.address, env=as_dana, input=token + "\n")

    assert cluster.json("submit", "--command", "true", env=as_dana)["user"] == "dana"
    assert "needs an admin's token" in cluster.cli("users", "add", "eve", env=as_dana, code=1).stderr
    assert "exists" in cluster.cli("users", "add", "dana", code=1).stderr
    assert (
        cluster.json("users", "set", "dana", "--quota", "none").items()
        >= {"quota": None, "weight": 3}.items()
    )
    assert "dana" in cluster.cli("users", "list").stdout
    cluster.cli("users", "revoke", "dana")
    assert "revoked" in cluster.cli("jobs", env=as_dana, code=1).stderr
    stored = b"".join(path.read_bytes() for path in cluster.home.glob("cluster/elastrain.db*"))
    assert b"dana" in stored
    assert token.encode() not in stored


def test_the_embedded_cluster_uses_nats_where_there_is_one(cluster):
    require("nats-server")
    report = cluster.json("doctor")
    assert (report["address"], report["dashboard_url"]) == (cluster.address, cluster.admin.dashboard_url())
    assert report["dashboard_url"].startswith("http://127.0.0.1:")
    assert {"name": "events", "result": "ok", "detail": "Through NATS."} in report["checks"]
    assert "already running" in cluster.cli("up", "--detach", code=1).stderr


def test_without_nats_a_job_runs_survives_down_and_goes_on_after_up(machine):
    machine.up("--no-nats", "--slots", "1")
    assert {"name": "events", "result": "ok", "detail": "Without NATS."} in machine.json("doctor")["checks"]
    job = machine.submit(
        'cd "$ELASTRAIN_CHECKPOINT_DIR"; [ -e begun ] || { touch begun; echo first; sleep 600; }; echo second'
    )
    pid = running(job).workers[0].pid
    wait_for(lambda: log_of(job) and not job.status().stop_loses_work)

    machine.cli("down")
    assert not is_running(pid)
    assert "No cluster is configured" in machine.cli("jobs", code=1).stderr
    machine.up("--no-nats", "--slots", "1")

    job = machine.client().job(job.id)
    succeeded(job)
    assert log_of(job) == "first\nsecond\n"


@pytest.mark.slow
def test_workers_outlive_a_killed_cluster_and_its_nats_server_does_not(machine, tmp_path):
    started = machine.json("up", "--detach", "--port", free_port(), "--slots", "1")
    machine.address = started["address"]
    job = machine.submit(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done")
    before = running(job).workers
    servers = [child.pid for child in psutil.Process(started["pid"]).children() if "nats" in child.name()]

    os.kill(started["pid"], signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, [started["pid"], *servers])))
    machine.up("--slots", "1")

    assert machine.address == started["address"]
    assert job.status().workers == before
    (tmp_path / "go").touch()
    succeeded(job)


@pytest.mark.slow
def test_run_starts_a_cluster_for_the_duration(machine):
    result = machine.cli("run", "--workers", "3", "--", "sh", "-c", "echo $$ | tee pid.txt")

    assert (machine.workdir / "elastrain-outputs/job-1/pid.txt").read_text() == result.stdout
    assert list(machine.home.glob("temporary-*")) == []
    assert (
        "cannot run on this machine" in machine.cli("run", "--gpu-types", "H100", "--", "ls", code=1).stderr
    )


@pytest.mark.slow
def test_up_names_a_taken_port_and_gives_another_clusters_login_back(machine):
    login = machine.home / "login.json"
    machine.home.mkdir()
    login.write_text(json.dumps({"format": 1, "address": "127.0.0.1:1", "token": "only copy"}))

    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = machine.cli("up", "--detach", "--port", taken.getsockname()[1], code=1)
    assert "the port is taken" in refused.stderr
    machine.up()
    assert machine.json("jobs") == []
    machine.cli("down")

    assert json.loads(login.read_text())["token"] == "only copy"
    assert "Nothing answers at 127.0.0.1:1" in machine.cli("doctor", code=1).stdout
