import resource
import signal

import psutil
import pytest

from elastrain_cluster.local.cluster import running_cluster
from tests.support.cluster import log_of, running, succeeded
from tests.support.tools import require
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow


def test_neither_down_nor_ctrl_c_drops_a_jobs_work_unasked(machine):
    machine.start("up", machine.program, "up", "--port=0", "--slots=1", "--no-nats")
    machine.address = wait_for(lambda: running_cluster(machine.home / "cluster")).address
    job = machine.submit("sleep 600")
    pid = running(job).workers[0].pid

    assert "Job 1 (sleep, of admin) cannot resume" in machine.cli("down", code=1).stderr
    machine.processes["up"].send_signal(signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in (machine.folder / "up.log").read_text())
    assert job.status().state == "running" and is_running(pid)

    machine.processes["up"].send_signal(signal.SIGINT)
    assert machine.processes["up"].wait(120) == 0
    assert not is_running(pid)


def test_a_nats_server_that_ends_is_started_again_and_doctor_tells_meanwhile(machine):
    require("nats-server")
    few_files = 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    started = machine.json(
        "up",
        "-d",
        "--port=0",
        "--slots=1",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, few_files),
    )
    machine.address, up = started["address"], psutil.Process(started["pid"])
    settings = machine.home / "cluster/nats/nats.conf"

    def events_check(code):
        return next(each for each in machine.json("doctor", code=code)["checks"] if each["name"] == "events")

    settings.unlink()
    settings.mkdir()  # so that it cannot come back yet
    next(child for child in up.children() if child.name() == "nats-server").kill()
    wait_for(lambda: not machine.admin.cluster().nats_connected)
    assert events_check(code=1)["result"] == "failed"

    settings.rmdir()
    job = machine.submit("ulimit -n")
    succeeded(job)
    assert int(log_of(job)) == min(few_files[1], 65536)
    wait_for(lambda: (now := machine.admin.cluster()).nats_connected and not now.unpublished_events)
    assert events_check(code=0)["result"] == "ok"
