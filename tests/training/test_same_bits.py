"""The promise, with real processes: nothing that the cluster does changes a job's bits."""

import hashlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cluster import log_of, succeeded, until
from tests.support.gate import GatedJob
from tests.support.tools import ROOT, SEARCH_PATH, lacking, require
from tests.support.waiting import wait_for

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


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_any_number_of_workers_gives_the_same_bits(cluster, undisturbed, tmp_path, workers):
    gated = GatedJob(cluster, workers=workers)
    in_first_fit = gated.grow_to(workers)
    gated.run_to(41)
    in_second_fit = gated.grow_to(workers)

    assert result_of(gated, tmp_path) == undisturbed
    assert pids(in_first_fit) == pids(in_second_fit)
    sizes = [(resize.to_workers, resize.step) for resize in gated.job.status().resizes]
    assert sizes == [(workers, 1), (1, 40), (workers, 41)]


def test_resizing_up_and_down_keeps_the_bits_and_the_survivors(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=1)
    chief = pids(gated.run_to(3))
    two = pids(gated.grow_to(2))
    gated.run_to(10)  # the next step follows validation and the callbacks of an epoch's end
    four = pids(gated.grow_to(4))
    gated.run_to(17)
    two_again = pids(gated.shrink_to(2))
    gated.run_to(44)
    three = pids(gated.grow_to(3))  # this newcomer has to replay the first fit
    gated.run_to(52)
    alone = pids(gated.shrink_to(1))

    assert result_of(gated, tmp_path) == undisturbed
    assert chief == two[:1] == alone
    assert two == four[:2] == two_again == three[:2]
    assert [resize.to_workers for resize in gated.job.status().resizes] == [2, 4, 2, 1, 3, 1]


def test_a_killed_chief_is_replaced_from_a_checkpoint_and_the_others_stay(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=2, checkpoint_interval="1s")
    chief, other = pids(gated.grow_to(2))
    gated.run_to(44)
    gated.grow_to(2)

    os.kill(chief, signal.SIGKILL)
    until(gated.job, lambda status: pids(status)[:1] not in ([], [chief]))
    gated.run_to(47)
    after = pids(gated.grow_to(2))

    assert result_of(gated, tmp_path) == undisturbed
    assert after[0] != chief
    assert after[1] == other
    assert log_of(gated.job).count("Epoch 1/4") == 1


def test_a_killed_worker_costs_no_restart(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=3)
    chief, victim, survivor = pids(gated.grow_to(3))
    gated.run_to(13)

    os.kill(victim, signal.SIGKILL)
    gated.run_to(16)
    after = until(gated.job, lambda status: status.resizes[-1].to_workers == 2)

    assert result_of(gated, tmp_path) == undisturbed
    assert pids(after) == [chief, survivor]
    assert "resuming" not in log_of(gated.job)


def test_a_frozen_worker_is_left_behind_and_ended(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=2, env={"ELASTRAIN_SILENCE_SECONDS": "5"})
    chief, frozen = pids(gated.grow_to(2))
    gated.run_to(5)

    os.kill(frozen, signal.SIGSTOP)
    gated.run_to(8)
    after = until(
        gated.job, lambda status: frozen not in [w.pid for w in status.workers + status.standby_workers]
    )

    assert result_of(gated, tmp_path) == undisturbed
    assert pids(after) == [chief]


def test_pausing_in_either_fit_and_resuming_keeps_the_bits(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=2)
    gated.grow_to(2)
    paused_at = []
    for step in (23, 45):
        gated.run_to(step)
        gated.job.pause(wait=False)
        paused = gated.creep_until(lambda status: status.state == "paused")
        paused_at.append(paused.step)
        assert not any(device.grants for device in cluster.admin.nodes()[0].devices)
        gated.job.resize(1)
        gated.job.resume()

    assert result_of(gated, tmp_path) == undisturbed
    assert all(f"resuming at step {step}." in log_of(gated.job) for step in paused_at)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(cluster, undisturbed, tmp_path):
    gated = GatedJob(cluster, workers=1, checkpoint_interval="1h")
    gated.run_to(45)
    blobs = cluster.home / f"cluster/blobs/jobs/{gated.job.id}"
    of_first_fit = set(blobs.iterdir())
    gated.job.pause(wait=False)
    gated.creep_until(lambda status: status.state == "paused")

    newest_weights = max(set(blobs.iterdir()) - of_first_fit, key=lambda path: path.stat().st_size)
    newest_weights.write_bytes(newest_weights.read_bytes()[:100])
    gated.job.resume()

    assert result_of(gated, tmp_path) == undisturbed
    assert "passing over the checkpoint" in log_of(gated.job)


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
        [*own_network, sys.executable, "-m", "tests.training.two_hosts", tmp_path],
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


def test_a_drain_moves_a_live_job_without_losing_a_step(machine, undisturbed, tmp_path):
    machine.serve("gpu-expander", interval="200ms", nats=False)
    machine.join("one", "--slots", "1")
    gated = GatedJob(machine, workers=1)
    gated.run_to(14)
    machine.join("two", "--slots", "1")

    machine.cli("drain", "one")
    moved = gated.creep_until(lambda status: [worker.node for worker in status.workers] == ["two"])

    assert result_of(gated, tmp_path / "outputs") == undisturbed
    assert f"resuming at step {moved.step}." in log_of(gated.job)
