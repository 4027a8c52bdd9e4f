"""Which jobs an urgent one freezes, and where and when frozen jobs go on."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import NOON, cluster, job, node


def unsaved(name, device, keeps=0, **fields):
    made = job(name, "ann", holds=[device], resumable=False, **{"can_freeze": True} | fields)
    return replace(made, workers=tuple(replace(worker, frozen_bytes=keeps) for worker in made.workers))


def frozen(name, *devices, **fields):
    made = job(name, "ann", len(devices), holds=devices, resumable=False, device_seconds=9, **fields)
    return replace(made, workers=(), frozen=tuple(replace(worker, id=0) for worker in made.workers))


def started_on(change):
    return [device.id for place in change.start for device in place.devices]


def test_an_urgent_job_suspends_before_it_freezes_and_freezes_before_it_stops():
    holders = [
        unsaved("young", "n/0", can_freeze=False),
        unsaved("old", "n/1", device_seconds=1e6),
        job("saved", "ann", holds=["n/2"]),
    ]
    for size, stopped in enumerate([{"saved": False}, {"saved": False, "old": True}], start=1):
        changes = decide(cluster(node(gpus=3), *holders, job("u", "root", size, urgent=True)), NOON)
        assert {name: change.freezes for name, change in changes.items() if change.stop} == stopped
    assert changes["old"].reason == "It is frozen to make room for urgent job u."


@pytest.mark.parametrize(("needed", "freezes"), [(0, True), (4, True), (5, False)])
def test_a_job_is_not_frozen_if_it_would_keep_the_host_memory_that_is_needed(needed, freezes):
    urgent = job("u", "root", urgent=True, memory_bytes=needed)
    change = decide(cluster(node(gpus=1, memory_bytes=10), unsaved("a", "n/0", keeps=6), urgent), NOON)["a"]
    assert change.stop and change.freezes == freezes


def test_a_frozen_job_takes_its_own_devices_before_older_jobs_and_no_others():
    older = job("older", "bob", 2, resumable=False, waiting_since=0)
    changes = decide(cluster(node(gpus=2), node("m", gpus=1), older, frozen("a", "n/1", "m/0")), NOON)
    assert started_on(changes["a"]) == ["n/1", "m/0"] and not changes["older"].start

    change = decide(cluster(node(), unsaved("b", "n/1"), frozen("a", "n/1")), NOON)["a"]
    assert not change.start and change.reason.endswith("on n/1, where job b runs.")


def test_a_job_that_loses_nothing_by_it_moves_aside():
    things = node(), job("b", "bob", 1, 4, holds=["n/0", "n/1", "n/2", "n/3"]), frozen("a", "n/1")
    changes = decide(cluster(*things), NOON)
    assert things[1].workers[1].id in changes["b"].stop and things[1].workers[0].id not in changes["b"].stop


def test_a_frozen_share_returns_beside_others_only_if_its_grant_fits():
    for theirs, starts in [(8, True), (9, False)]:
        other = job("b", "bob", holds=["n/0"], share=theirs, resumable=False)
        assert bool(decide(cluster(node(), other, frozen("a", "n/0", share=8)), NOON)["a"].start) == starts


@pytest.mark.parametrize("draining", [False, True])
def test_a_thaw_keeps_to_the_quota_and_not_to_a_drain_or_a_budget(draining):
    things = node(draining=draining), frozen("a", "n/2")
    assert started_on(decide(cluster(*things, ann=User(budget_warning="Spent.")), NOON)["a"]) == ["n/2"]
    change = decide(cluster(*things, ann=User(quota=0)), NOON)["a"]
    assert not change.start and "quota" in change.reason


def test_a_frozen_job_whose_device_is_gone_says_so_and_blocks_nobody():
    for nodes in ([node(lost=[0])], [node("m")]):
        changes = decide(cluster(*nodes, frozen("a", "n/0"), job("b", "bob", 3)), NOON)
        assert "lost or offline" in changes["a"].reason and len(changes["b"].start) == 3


def test_a_job_that_is_not_urgent_does_not_take_the_memory_that_a_freeze_needs():
    holder = unsaved("a", "n/0", keeps=5, memory_bytes=5)
    urgent, other = job("u", "root", urgent=True, memory_bytes=2), job("b", "bob", gpus=0, memory_bytes=6)
    changes = decide(cluster(node(gpus=1, memory_bytes=10), holder, other, urgent), NOON)
    assert changes["a"].freezes and not changes["b"].start


@pytest.mark.parametrize(("needed", "starts"), [(2, True), (3, False)])
def test_the_memory_that_a_freeze_will_take_is_kept_while_it_is_under_way(needed, starts):
    holder = unsaved("a", "n/0", keeps=8, memory_bytes=2)
    workers = tuple(replace(worker, stopping=True, freezing=True) for worker in holder.workers)
    holder = replace(holder, workers=workers, min_workers=0, max_workers=0)
    changes = decide(cluster(node(memory_bytes=10), holder, job("b", "bob", memory_bytes=needed)), NOON)
    assert bool(changes["b"].start) == starts


def test_a_job_that_only_frozen_memory_keeps_out_is_told_so():
    machine, gib = node(memory_bytes=4 << 30, frozen_bytes=6 << 30), 1 << 30
    changes = decide(
        cluster(machine, job("b", "bob", memory_bytes=8 * gib), job("c", "bob", memory_bytes=11 * gib)), NOON
    )
    assert changes["b"].reason.endswith("and waits for the host memory that frozen jobs hold on n.")
    assert changes["c"].reason.endswith("no nodes fit.")


def test_a_draining_node_that_no_longer_lists_a_frozen_jobs_device_stops_no_decision():
    changes = decide(
        cluster(node(gpus=1, draining=True), node("m"), frozen("a", "n/3"), job("b", "bob")), NOON
    )
    assert "lost or offline" in changes["a"].reason and changes["b"].start
