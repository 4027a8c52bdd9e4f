import json
import os
import signal

import psutil
import pytest

from tests.support.cluster import SHORT_NODE_TIMEOUT, log_of, running, succeeded, until
from tests.support.waiting import is_running, wait_for

STUBBORN_GRANDCHILD = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.environ.clear()
        print(os.getpid())
        time.sleep(600)
    os._exit(0)
time.sleep(600)
"""

RESTARTABLE = """
import json, os, pathlib, signal, sys, time
count = pathlib.Path(os.environ["ELASTRAIN_CHECKPOINT_DIR"], "starts")
starts = int(count.read_text()) + 1 if count.exists() else 1
signal.signal(signal.SIGTERM, lambda *_: (count.write_text(str(starts)), sys.exit(0)))
seen = {name: os.environ[name] for name in ("TF_CONFIG", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")}
with open(sys.argv[1], "a") as file:
    print(json.dumps(seen | {"starts": starts}), file=file)
time.sleep(600)
"""


@pytest.fixture
def one_node(machine):
    machine.serve("gpu-expander", interval="100ms", nats=False)
    machine.join("one", "--slots", "1", "--grace", "1s")
    return machine


@pytest.mark.slow
def test_after_a_daemon_restart_cancel_ends_the_whole_tree_before_the_device_is_reused(one_node):
    job = one_node.submit(["python", "-c", STUBBORN_GRANDCHILD])
    grandchild = int(wait_for(lambda: log_of(job)))
    next_job = one_node.submit(f"test -e /proc/{grandchild} && echo overlap || echo alone")
    one_node.kill("one")
    one_node.start("one")

    assert job.cancel().state == "cancelled"

    assert not is_running(grandchild)
    succeeded(next_job)
    assert log_of(next_job) == "alone\n"


@pytest.mark.slow
def test_a_job_that_ends_while_its_daemon_is_down_keeps_its_code_log_and_files(machine, tmp_path):
    machine.serve("gpu-expander", interval="100ms", nats=False)
    machine.join("one", "--slots", "1")
    job = machine.submit(
        f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo after | tee made; exit 9"
    )
    pid = running(job).workers[0].pid
    wait_for(lambda: log_of(job))

    machine.kill("one")
    (tmp_path / "go").touch()
    wait_for(lambda: not is_running(pid))
    machine.start("one")

    assert job.wait().exit_code == 9
    assert log_of(job) == "before\nafter\n"
    assert [path.name for path in job.download_outputs(tmp_path / "out")] == ["made"]
    wait_for(lambda: not list(machine.home.glob("nodes/one/workers/*")))


@pytest.mark.slow
def test_a_silent_node_loses_its_job_and_ends_the_stale_worker_when_it_returns(machine):
    machine.serve("gpu-expander", interval="100ms", nats=False, node_timeout=SHORT_NODE_TIMEOUT)
    machine.join("one", "--slots", "1", "--grace", "1s")
    job = machine.submit("sleep 600", retries=1)
    stale = running(job).workers[0].pid
    machine.join("two", "--slots", "1")

    machine.processes["one"].send_signal(signal.SIGSTOP)
    moved = until(job, lambda status: [worker.node for worker in status.workers] == ["two"])
    assert is_running(stale)
    machine.processes["one"].send_signal(signal.SIGCONT)

    wait_for(lambda: not is_running(stale) and all(node.online for node in machine.admin.nodes()))
    assert job.status().workers == moved.workers


@pytest.mark.slow
def test_joining_needs_the_token_and_a_free_name(one_node, tmp_path):
    token = one_node.cli("nodes", "token").stdout.removesuffix("\n")
    elsewhere = {"ELASTRAIN_HOME": str(tmp_path / "other")}
    join = ["join", one_node.address, "--slots", "1", "--name", "one", "--token"]

    assert "token is unknown" in one_node.cli(*join, "wrong", env=elsewhere, code=1).stderr
    assert "Another node is called one" in one_node.cli(*join, token, env=elsewhere, code=1).stderr


def test_what_a_finished_job_leaves_running_is_ended(cluster):
    job = cluster.submit("setsid sleep 600 & echo $!")
    succeeded(job)
    assert not is_running(int(log_of(job)))


def test_a_worker_whose_keeper_is_killed_is_ended_and_started_again(cluster):
    job = cluster.submit("sleep 600", retries=1)
    pid = running(job).workers[0].pid

    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)

    until(job, lambda status: [worker.pid for worker in status.workers] not in ([], [pid]))
    assert not is_running(pid)


def test_a_restart_job_starts_again_at_each_size_with_a_new_tf_config_and_its_checkpoint(cluster, tmp_path):
    record = tmp_path / "seen"
    record.touch()
    job = cluster.submit(["python", "-c", RESTARTABLE, record], resize="restart", resumable=True)

    def seen_at(start, workers):
        found = [line for line in map(json.loads, record.read_text().splitlines()) if line["starts"] == start]
        return sorted(found, key=lambda line: line["RANK"]) if len(found) == workers else None

    wait_for(lambda: seen_at(1, 1))
    job.resize(3)
    three = wait_for(lambda: seen_at(2, 3))
    running(job, 3)
    job.resize(2)
    wait_for(lambda: seen_at(3, 2))

    configs = [json.loads(line["TF_CONFIG"]) for line in three]
    assert [config["task"] for config in configs] == [{"type": "worker", "index": rank} for rank in range(3)]
    assert all(config["cluster"] == configs[0]["cluster"] for config in configs)
    assert len(set(configs[0]["cluster"]["worker"])) == 3
    assert [(line["RANK"], line["WORLD_SIZE"]) for line in three] == [("0", "3"), ("1", "3"), ("2", "3")]
    assert len({(line["MASTER_ADDR"], line["MASTER_PORT"]) for line in three}) == 1
    assert [(each.from_workers, each.to_workers) for each in running(job, 2).resizes] == [(1, 3), (3, 2)]


@pytest.mark.parametrize("failing", ["1", "01"])
def test_a_restart_job_shows_a_failing_workers_traceback_once(cluster, failing):
    program = (
        f"import os, time; assert os.environ['RANK'] not in '{failing}', 'my ' + 'fault'; time.sleep(600)"
    )

    result = cluster.cli(
        "run", "--resize", "restart", "--workers", "2", "--", "python", "-c", program, code=1
    )

    assert (result.stdout + result.stderr).count("AssertionError: my fault") == 1


def test_two_users_share_by_shrinking_and_growing_back(cluster):
    (alice, _), (bob, _) = cluster.new_user(), cluster.new_user()
    first = cluster.submit("sleep 600", alice, workers="1..4", resize="restart", resumable=True)
    running(first, 4)

    second = cluster.submit("sleep 600", bob, workers="1..4", resize="restart", resumable=True)
    running(second, 2), running(first, 2)
    second.cancel()

    assert [resize.to_workers for resize in running(first, 4).resizes] == [2, 4]
