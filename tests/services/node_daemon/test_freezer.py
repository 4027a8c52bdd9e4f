"""The driver's checkpoint calls, against a stand-in for its libraries."""

import subprocess
import sys

import psutil
import pytest

from elastrain import ConflictError
from tests.services.node_daemon.test_devices import MIB, cards, with_driver  # noqa: F401
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.folders import files_in
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

HOLDER = """
import ctypes, os, sys, time
driver, address, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t(100 << 20)
if "forks" in sys.argv:
    os.fork()
driver.cuMemAlloc_v2(ctypes.byref(address), size)
if "unified" in sys.argv:
    driver.cuMemAllocManaged(ctypes.byref(address), size, 1)
if "nccl" in sys.argv:
    ctypes.CDLL(None).prctl(15, b"NCCL Progress 0")  # names the thread
os.write(1, b"holds\\n")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""
GPU_CHECK = """
from elastrain_runtime.core.collectives.choice import NcclOffer
from elastrain_runtime.gpu_check.checks import Checks
print(dict(Checks(NcclOffer(), True).all([]))["freezing a process"]())
"""


@pytest.fixture
def state(cards):  # noqa: F811
    return cards


def hold(machine, *traits, **keys):
    job = machine.submit([sys.executable, "-c", HOLDER, str(machine.folder / "done"), *traits], **keys)
    wait_for(lambda: log_of(job).count("holds") == 1 + ("forks" in traits))
    return job, running(job).workers[0].pid


def calls_on(state, pid):
    return [
        line.split()[0] for line in (state / ".calls").read_text().splitlines() if line.endswith(f" {pid}")
    ]


def test_a_process_leaves_its_card_and_returns_only_once_there_is_room(machine, state):
    machine.up("--cpus", "8")
    job, pid = hold(machine)
    job.pause()
    assert calls_on(state, pid) == ["Lock", "Checkpoint"] and not (state / f"own-{pid}").exists()
    assert psutil.Process(pid).status() == psutil.STATUS_STOPPED
    assert machine.admin.nodes()[0].booked_memory_bytes >= 100 * MIB

    (state / "stranger").write_text("0 1 45400 0")
    job.resume()
    wait_for(lambda: any("stays frozen" in log.read_text() for log in files_in(machine.home, "cluster.log")))
    assert calls_on(state, pid) == ["Lock", "Checkpoint"]
    (state / "stranger").unlink()
    wait_for(lambda: calls_on(state, pid) == ["Lock", "Checkpoint", "Restore", "Unlock"])
    (machine.folder / "done").touch()
    succeeded(job)


def test_what_the_driver_cannot_take_is_never_handed_to_it_and_an_error_is_survived_or_told(machine, state):
    machine.up("--cpus", "8")
    held = {
        why: hold(machine, trait)
        for trait, why in [("unified", "unified"), ("nccl", "NCCL"), ("forks", "several")]
    }
    for why, (job, pid) in held.items():
        with pytest.raises(ConflictError, match=f"Nor can it be frozen, because .*{why}"):
            job.pause()
        assert calls_on(state, pid) == [] and running(job).workers[0].pid == pid

    running(urgent := machine.submit("sleep 600", gpus=3, priority="urgent"))  # as without freezing
    assert {job.status().state for job, _ in held.values()} == {"failed"}
    urgent.cancel()

    limited = hold(machine, memory="90MiB")[0]
    with pytest.raises(ConflictError, match="would not fit within"):
        limited.pause()
    limited.cancel()

    job, pid = hold(machine)
    (state / ".fail-Checkpoint").touch()
    with pytest.raises(ConflictError, match="cuCheckpointProcessCheckpoint failed"):
        job.pause()
    assert calls_on(state, pid) == ["Lock", "Checkpoint", "Unlock"]
    (state / ".fail-Checkpoint").rename(state / ".fail-Restore")
    assert job.pause().state == "paused"
    job.resume()
    assert "could not be brought back" in until(job, lambda status: status.state == "failed").reason


def test_a_driver_that_fails_the_self_test_is_not_used_and_fails_gpu_check(machine, state):
    def gpu_check():
        return subprocess.run(
            [sys.executable, "-c", GPU_CHECK], env=machine.env, capture_output=True, text=True
        )

    assert "came back unchanged" in gpu_check().stdout
    (state / ".fail-Restore").touch()
    assert "cuCheckpointProcessRestore failed" in gpu_check().stderr

    machine.up("--cpus", "8")
    job, pid = hold(machine)
    assert job.status().pause_loses_work
    with pytest.raises(ConflictError, match="has not passed the node's self-test"):
        job.pause()
    assert calls_on(state, pid) == []
