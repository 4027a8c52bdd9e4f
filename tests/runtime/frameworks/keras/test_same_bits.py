"""The promise, with real processes: nothing that the cluster does changes a job's bits."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.cluster import log_of, succeeded, until
from tests.support.gate import GatedJob
from tests.support.tools import ROOT, SEARCH_PATH, lacking, require
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow


def result_of(gated, folder):
    gated.release()
    status = succeeded(gated.job)
    gated.job.download_outputs(folder)
    with np.load(folder / "state.npz") as state:
        assert (
            status.weights_sha256 == hashlib.sha256(b"".join(a.tobytes() for a in state.values())).hexdigest()
        )
    assert log_of(gated.job).count("after the last fit") == 1
    assert "The best weights are those of epoch 2." in log_of(gated.job)
    assert (folder / "best.weights.h5").exists()
    files = {name: (folder / name).read_text() for name in ("history.json", "epochs.csv")}
    return {"sha256": status.weights_sha256, "step": status.step, **files}


def pids(status):
    return [worker.pid for worker in status.workers]


@pytest.fixture(scope="module")
def undisturbed(_shared_cluster, tmp_path_factory):
    _shared_cluster.workdir = tmp_path_factory.mktemp("undisturbed") / "work"
    result = result_of(GatedJob(_shared_cluster, workers=1), tmp_path_factory.mktemp("outputs"))
    assert result["step"] == 60
    return result


def test_another_seed_gives_other_bits(cluster, undisturbed, tmp_path):
    assert result_of(GatedJob(cluster, workers=1, seed=8), tmp_path)["sha256"] != undisturbed["sha256"]


def lose_last_worker(gated, by):
    """The pids of the others, once they have gone on without it. No other worker takes its place."""
    *others, victim = pids(before := gated.job.status())
    os.kill(victim, by)
    gated.run_to(before.step + 2)
    until(gated.job, lambda status: victim not in [w.pid for w in status.workers + status.standby_workers])
    gated.job.resize(len(others))
    until(
        gated.job, lambda status: not status.standby_workers and status.resizes[-1].to_workers == len(others)
    )
    wait_for(lambda: not is_running(victim))
    return pids(gated.job.status())


def pause(gated, cluster):
    """The step at which it stopped."""
    gated.job.pause(wait=False)
    step = gated.creep_until(lambda status: status.state == "paused").step
    assert not any(device.grants for device in cluster.admin.nodes()[0].devices)
    return step


def test_resizes_and_lost_workers_keep_the_bits_and_the_survivors(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=1, env={"ELASTRAIN_SILENCE_SECONDS": "20"})
    chief = pids(gated.run_to(3))
    two = pids(gated.grow_to(2))
    gated.run_to(10)  # the next step follows validation and the callbacks of an epoch's end
    four = pids(gated.grow_to(4))
    gated.run_to(23)
    assert pids(gated.shrink_to(2)) == four[:2] == two
    gated.run_to(41)
    assert pids(gated.run_to(42)) == two  # it has stayed in for the second fit
    four = pids(gated.grow_to(4))
    assert four[:2] == two
    assert lose_last_worker(gated, signal.SIGKILL) == four[:3]
    gated.run_to(52)
    assert lose_last_worker(gated, signal.SIGSTOP) == two
    assert pids(gated.shrink_to(1)) == two[:1] == chief
    assert "Only one that succeeded" in cluster.cli("verify", gated.job.id, code=1).stderr

    assert result_of(gated, tmp_path) == undisturbed
    assert "resuming" not in log_of(gated.job)
    assert [(resize.to_workers, resize.step) for resize in gated.job.status().resizes] == [
        (2, 3), (4, 10), (2, 23), (4, 42), (3, 43), (2, 52), (1, 54),
    ]  # fmt: skip
    report = cluster.json("verify", gated.job.id)
    assert report["equal"]
    assert [job["most_workers"] for job in report["jobs"]] == [4, 1]


def test_losing_the_chief_in_a_save_or_every_worker_costs_only_steps(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=2, checkpoint_interval="1s")
    chief, other = pids(gated.grow_to(2))
    gated.run_to(42)

    Path(f"{gated._file}.die-in-a-save").touch()
    gated.creep_until(lambda status: not is_running(chief))
    until(gated.job, lambda status: pids(status)[:1] not in ([], [chief]))
    gated.run_to(gated._step + 1)
    after = pids(gated.grow_to(2))
    for pid in after:
        os.kill(pid, signal.SIGKILL)
    gated.job.resize(1)

    assert result_of(gated, tmp_path) == undisturbed
    assert after[0] != chief
    assert after[1] == other
    assert log_of(gated.job).count("Epoch 1/4") == 1


def test_a_pause_loses_no_step_and_a_damaged_checkpoint_gives_way(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=2, checkpoint_interval="1h")
    gated.grow_to(2)
    gated.run_to(23)
    in_first_fit = pause(gated, cluster)
    gated.job.resize(1)
    gated.job.resume()
    gated.run_to(43)
    in_second_fit = pause(gated, cluster)
    gated.job.resume()
    gated.run_to(in_second_fit + 2)

    blobs = cluster.home / f"cluster/blobs/jobs/{gated.job.id}"
    last = pause(gated, cluster)
    contents = (path.read_bytes() for path in blobs.iterdir())
    latest_fits = [json.loads(each)["fits"][-1] for each in contents if each.startswith(b'{"format"')]
    newest_weights = blobs / max(latest_fits, key=lambda fit: fit["position"]["step"] % 40)["variables"]
    newest_weights.write_bytes(newest_weights.read_bytes()[:100])
    gated.job.resume()

    assert result_of(gated, tmp_path) == undisturbed
    log = log_of(gated.job)
    *paused_at, fallen_back_to = map(int, re.findall(r"resuming at step (\d+)", log))
    assert paused_at == [in_first_fit, in_second_fit]
    assert in_second_fit <= fallen_back_to < last
    assert f"passing over the checkpoint of step {last}" in log


def test_training_outlives_every_service_and_moves_between_nodes(machine, undisturbed, tmp_path):
    machine.serve("gpu-expander", "mem-controller")
    machine.join("one", "--slots", "1")
    machine.join("two", "--slots", "1")
    gated = GatedJob(machine, workers=2)
    before = gated.grow_to(2)
    assert {worker.node for worker in before.workers} == {"one", "two"}

    everything = list(machine.processes)
    for name in everything:
        machine.kill(name)
    gated._allow(30)
    chief_log = next(machine.home.glob(f"nodes/{before.workers[0].node}/workers/*/log"))
    wait_for(lambda: "Epoch 3/4" in chief_log.read_text())
    for name in everything:
        machine.start(name)
    after = gated.run_to(31)

    assert pids(after) == pids(before)
    assert len(after.resizes) == 1
    assert result_of(gated, tmp_path / "outputs") == undisturbed
    assert log_of(gated.job).count("Epoch 3/4") == 1


def test_two_hosts_with_no_shared_folder_train_through_a_cut_cable(undisturbed, tmp_path):
    require("ip"), require("nsenter")
    own_network = [require("unshare"), "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*own_network, "true"], capture_output=True).returncode:
        lacking("permission to make a network namespace")

    result = subprocess.run(
        [*own_network, sys.executable, "-m", "tests.runtime.frameworks.keras.two_hosts", tmp_path],
        cwd=ROOT,
        env=os.environ | {"PATH": SEARCH_PATH},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "sha256": undisturbed["sha256"],
        "hosts": {"near": "10.77.0.1", "far": "10.77.0.2"},
        "nodes": [["near", "far"]] * 2,
    }


def test_a_thawed_node_is_fenced_off_and_a_drain_moves_the_job_there(machine, undisturbed, tmp_path):
    machine.serve("gpu-expander", interval="200ms", nats=False, node_timeout="12s")
    machine.join("one", "--slots", "1")
    machine.join("two", "--slots", "1")
    gated = GatedJob(machine, workers=2, env={"ELASTRAIN_SILENCE_SECONDS": "10"})
    chief, other = gated.grow_to(2).workers
    worker = psutil.Process(other.pid)
    node = [psutil.Process(machine.processes[other.node].pid), worker.parent(), worker]

    for process in node:
        process.suspend()
    gated.run_to(8)
    wait_for(lambda: [each.name for each in machine.admin.nodes() if each.online] == [chief.node])
    gated.job.resize(1)
    for process in node[::-1]:  # the worker first, with the old step's command still to read
        process.resume()
    gated.run_to(15)
    wait_for(lambda: not is_running(other.pid) and all(each.online for each in machine.admin.nodes()))
    assert pids(gated.run_to(24)) == [chief.pid]  # the best epoch is over, and two worse ones are to come

    machine.cli("drain", chief.node)
    moved = gated.creep_until(lambda status: [worker.node for worker in status.workers] == [other.node])

    assert result_of(gated, tmp_path / "outputs") == undisturbed
    assert re.findall(r"resuming at step (\d+)", log_of(gated.job)) == [f"{moved.step}"]
