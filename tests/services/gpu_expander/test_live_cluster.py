"""The policy behind a real job manager and real nodes."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from elastrain.base.errors import PermissionDeniedError
from tests.support.cluster import log_of, running, succeeded, until
from tests.support.waiting import wait_for

COUNTS_ITS_STARTS = 'cd "$ELASTRAIN_CHECKPOINT_DIR"; echo start >> log; grep -c start log; exec sleep 600'


def test_status_shows_the_place_in_the_queue_and_only_an_admin_grants_urgency(cluster):
    bob, token = cluster.new_user()
    holder = cluster.submit("sleep 600", workers=4)
    running(holder)
    first, second = (cluster.submit("sleep 600", client=bob, workers=4) for _ in range(2))
    status = until(second, lambda status: status.queue_place == 2)
    assert f"job {holder.id} holds 4 against its owner's share of 2" in status.reason
    assert "place 1" in cluster.cli("status", first.id).stdout

    second.set_priority("high")
    until(second, lambda status: status.queue_place == 1)
    with pytest.raises(PermissionDeniedError, match="only an admin"):
        cluster.submit("true", client=bob, priority="urgent")
    refused = cluster.cli(
        "priority",
        first.id,
        "urgent",
        env={"ELASTRAIN_ADDRESS": cluster.address, "ELASTRAIN_TOKEN": token},
        code=1,
    )
    assert "only an admin" in refused.stderr

    cluster.admin.job(first.id).set_priority("urgent")
    assert running(first).queue_place is None
    assert holder.status().frozen_workers
    assert f"urgent job {first.id}" in holder.status().reason


def test_a_large_job_starts_once_the_running_jobs_of_another_users_backlog_have_ended(cluster, shared_disk):
    (ann, _), (bob, _) = cluster.new_user(), cluster.new_user()
    gated = 'until [ -e "$GATE" ]; do sleep 0.1; done'
    backlog = [cluster.submit(gated, client=ann, env={"GATE": f"{shared_disk}/gate{n}"}) for n in range(20)]
    for job in backlog[:4]:
        running(job)
    large = cluster.submit("sleep 600", client=bob, workers=4, resize="restart")
    until(large, lambda status: status.queue_place)
    for n, job in enumerate(backlog[:4]):
        (shared_disk / f"gate{n}").touch()
        succeeded(job)
        if n == 0:
            until(backlog[4], lambda status: f"reserved for job {large.id}" in status.reason)

    running(large, workers=4)
    assert not any(job.status().started_at for job in backlog[4:])


def test_a_restart_job_is_suspended_only_if_it_can_resume_and_the_event_says_for_whom(cluster):
    (ann, _), (bob, _) = cluster.new_user(), cluster.new_user()
    unsaved, resumable = (
        cluster.submit("sleep 600", client=ann, workers=2, resize="restart", resumable=each)
        for each in (False, True)
    )
    pids = [worker.pid for worker in running(unsaved, workers=2).workers]
    running(resumable, workers=2)
    newcomer = cluster.submit("true", client=bob)
    succeeded(newcomer)

    assert [worker.pid for worker in unsaved.status().workers] == pids
    messages = [event.message for event in cluster.admin.events(resumable.id)]
    assert f"It is suspended to make room for job {newcomer.id}." in messages


def test_a_lowered_quota_says_which_jobs_give_way(cluster):
    ann, _ = cluster.new_user()
    jobs = [cluster.submit("sleep 600", client=ann, resumable=each) for each in (True, False, False)]
    for job in jobs:
        running(job)
    said = cluster.cli("users", "set", jobs[0].status().user, "--quota", "1").stderr.splitlines()

    assert said[0].startswith(f"Job {jobs[0].id} is suspended")
    assert [line.endswith("since a stop would lose its work.") for line in said] == [False, True, True]
    until(jobs[0], lambda status: status.state == "queued")


def test_shares_spread_over_the_idle_slots_and_then_double_up(cluster):
    jobs = [cluster.submit("sleep 600", gpu_memory="1GiB") for _ in range(5)]
    slots = Counter(running(job).workers[0].device for job in jobs)
    assert sorted(slots.values()) == [1, 1, 1, 2]


@pytest.mark.slow
def test_a_drain_moves_a_job_with_its_checkpoint_and_outlasts_a_restart_of_the_node(machine):
    machine.serve("gpu-expander", interval="100ms", nats=False)
    machine.join("one", "--slots", "1")
    job = machine.submit(COUNTS_ITS_STARTS, resize="restart")
    wait_for(lambda: log_of(job) == "1\n")
    machine.join("two", "--slots", "1")
    with pytest.raises(PermissionDeniedError):
        machine.new_user()[0].drain("one")
    assert 'no node "three"' in machine.cli("drain", "three", code=1).stderr

    assert machine.json("drain", "one")["draining"]

    wait_for(lambda: log_of(job) == "1\n2\n")
    assert running(job).workers[0].node == "two"
    machine.kill("one")
    machine.start("one")
    wait_for(lambda: sum("one joined" in event.message for event in machine.admin.events()) == 2)
    assert re.search(r"one +drained", machine.cli("nodes").stdout)
    later = machine.submit("true")
    until(later, lambda status: status.queue_place == 1)
    machine.cli("undrain", "one")
    succeeded(later)


@pytest.mark.slow
def test_a_mirrored_strategy_loop_goes_from_one_worker_to_two_and_back_without_losing_a_step(
    cluster, tmp_path
):
    shutil.copy(Path(__file__).parent / "scripts/mirrored.py", cluster.workdir)
    job = cluster.submit(["python", "mirrored.py", tmp_path / "finish"], resize="restart", resumable=True)

    def starts():
        return [tuple(map(int, each)) for each in re.findall(r"from step (\d+) on (\d+)", log_of(job))]

    until(job, lambda _: len(starts()) == 1)
    job.resize(2)
    until(job, lambda _: len(starts()) == 2)
    job.resize(1)
    until(job, lambda _: len(starts()) == 3)
    (tmp_path / "finish").touch()
    status = succeeded(job)

    saves = [json.loads(line) for line in log_of(job).splitlines() if line.startswith('{"step"')]
    assert starts() == [(0, 1), (saves[0]["step"], 2), (saves[1]["step"], 1)]
    assert [(each.from_workers, each.to_workers) for each in status.resizes] == [(1, 2), (2, 1)]
    # Gradient descent on this loss has a closed form, which holds only if every step saw all eight rows once.
    assert saves[2]["weight"] == pytest.approx(3 * (1 - (1 - 1e-5 * 51) ** saves[2]["step"]), rel=1e-9)
