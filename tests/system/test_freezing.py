"""Programs that cannot resume are frozen in place, as real processes on slots."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.support.cluster import SHORT_NODE_TIMEOUT, log_of, running, succeeded, until
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.slow

# Its count is only in its memory. It has a child in a session of its own, which writes too.
COUNTER = """
import os, sys, time
ballast, is_child = b"x" * 40_000_000, not os.fork()
if is_child:
    os.setsid()
count = 0
while not os.path.exists(sys.argv[1] + "/done"):
    with open(f"{sys.argv[1]}/{is_child}-{os.getenv('RANK', 0)}", "a") as file:
        print(count := count + 1, file=file)
    time.sleep(0.02)
print("finished")
"""


def count(cluster, folder, **keys):
    job = cluster.submit([sys.executable, "-c", COUNTER, str(folder)], **keys)
    workers = running(job, keys.get("workers", 1)).workers
    wait_for(lambda: len(list(folder.glob("[TF]*-?"))) == 2 * len(workers))
    return job, [each for w in workers for each in [psutil.Process(w.pid), *psutil.Process(w.pid).children()]]


def are_stopped(processes):
    """One that waits for the disk stops only as that ends. One that was never stopped is mostly asleep."""

    def states():
        return {each.status() for each in processes}

    return psutil.STATUS_SLEEPING not in states() and wait_for(
        lambda: states() == {psutil.STATUS_STOPPED}, 30
    )


def ends_with_nothing_lost(job, folder):
    (folder / "done").touch()
    assert succeeded(job).run == 1 and "finished" in log_of(job)
    for file in folder.glob("[TF]*-?"):
        counts = list(map(int, file.read_text().split()))
        assert counts == list(range(1, len(counts) + 1))


def test_a_pause_frees_the_slot_books_the_memory_and_loses_nothing(cluster, tmp_path):
    job, processes = count(cluster, tmp_path)
    before = job.status()
    assert before.stop_loses_work and not before.pause_loses_work

    assert "It is frozen on" in cluster.cli("pause", job.id).stderr
    paused, (node,) = job.status(), cluster.admin.nodes()
    assert (paused.state, paused.workers) == ("paused", []) and are_stopped(processes)
    assert node.booked_memory_bytes > 40e6 and node.frozen_jobs == [job.id] and node.booked_cpus == 0
    assert not any(device.grants for device in node.devices)
    assert "paused, frozen" in cluster.cli("jobs").stdout
    assert "cannot resume" in cluster.cli("down", code=1).stderr

    occupant = cluster.submit("sleep 600", gpus=4)
    running(occupant)
    job.resume()
    until(job, lambda status: f"where job {occupant.id} runs" in status.reason)
    newcomer = cluster.submit("sleep 600", gpus=4, priority="high")
    assert are_stopped(processes)
    occupant.cancel()
    assert running(job).workers == before.workers and newcomer.status().state == "queued"
    assert cluster.admin.nodes()[0].booked_memory_bytes == 0
    ends_with_nothing_lost(job, tmp_path)


def test_an_urgent_job_freezes_all_ranks_and_their_limit_and_account_stand_still(cluster, tmp_path):
    def used_seconds():
        rows = cluster.json("usage", "--by", "job")
        return 3600 * next(row["gpu_hours"] for row in rows if row["job"] == job.id)

    limit, began = 20, time.monotonic()
    job, processes = count(cluster, tmp_path, workers=2, resize="restart", time_limit=f"{limit}s")
    urgent = cluster.submit("sleep 600", gpus=4, priority="urgent")
    running(urgent)
    frozen_at, used = time.monotonic(), used_seconds()
    status = until(job, lambda status: f"urgent job {urgent.id}" in status.reason)
    assert status.state == "queued" and len(status.frozen_workers) == 2 and are_stopped(processes)

    wait_for(lambda: time.monotonic() - frozen_at > limit + 1)
    assert used_seconds() == used
    urgent.cancel()
    running(job, 2)
    ends_with_nothing_lost(job, tmp_path)
    assert used < used_seconds() < 2 * (time.monotonic() - began - limit)


def test_an_elastic_holder_makes_way_on_the_very_slot(cluster, tmp_path):
    job, _ = count(cluster, tmp_path)
    device = job.status().workers[0].device
    job.pause()
    holder = cluster.submit("sleep 600", workers="1..4", resize="restart", resumable=True)
    running(holder, 4)
    job.resume()
    assert running(job).workers[0].device == device
    running(holder, 3)


def test_a_frozen_job_can_be_cancelled_and_one_that_is_killed_does_not_run_again(cluster, tmp_path):
    job, processes = count(cluster, tmp_path)
    job.pause()
    job.cancel()
    assert job.status().state == "cancelled" and not any(is_running(each.pid) for each in processes)

    for retries, state in [(0, "failed"), (1, "paused")]:
        job = cluster.submit(["sleep", "600"], cluster.new_user()[0], retries=retries)  # behind its walls
        pid = running(job).workers[0].pid
        job.pause()
        assert are_stopped([psutil.Process(pid)])
        os.kill(pid, signal.SIGKILL)
        status = until(job, lambda status: not status.frozen_workers)
        assert status.state == state and "lost its frozen worker" in status.reason
    assert cluster.admin.nodes()[0].booked_memory_bytes == 0


def test_it_outlives_the_daemon_the_job_manager_and_a_lapsed_lease_and_holds_up_a_drain(machine, tmp_path):
    machine.serve("gpu-expander", "mem-controller", nats=False, node_timeout=SHORT_NODE_TIMEOUT)
    machine.join("n", "--slots", "1")
    job, processes = count(machine, tmp_path, retries=1)  # so that its keeper fences it
    job.pause()

    machine.kill("n")
    until(job, lambda status: "does not answer" in status.reason)
    machine.kill("job-manager")
    machine.start("job-manager")
    machine.start("n")
    until(job, lambda status: "goes on where it was" in status.reason)
    succeeded(machine.submit("sleep 2"))
    assert are_stopped(processes)

    machine.admin.drain("n")
    with pytest.raises(TimeoutError):
        machine.admin.wait_until_drained("n", 0.1)
    job.resume()
    running(job)
    ends_with_nothing_lost(job, tmp_path)
    assert machine.admin.wait_until_drained("n", 30).frozen_jobs == []
