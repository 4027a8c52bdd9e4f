"""The scheduler stops no job that it could not bring back, unless an urgent job starts in its place."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import ALL_FOUR, NOON, cluster, devices_of, job, node, sizes

LATER = NOON + 600


def stopped(snapshot):
    return {name for name, change in decide(snapshot, LATER).items() if change.stop}


@pytest.mark.parametrize(
    ("things", "users"),
    [
        pytest.param([node(gpus=2), job("b", "speech")], {}, id="fair share"),
        pytest.param([node(gpus=2), job("b", "vision", priority=3)], {}, id="priority"),
        pytest.param([node()], {}, id="growth"),
        pytest.param([node(draining=True), node("other")], {}, id="drain"),
        pytest.param([node(gpus=2)], {"vision": User(quota=1)}, id="quota"),
    ],
)
def test_a_restart_job_keeps_its_size_until_it_has_saved_something(things, users):
    unsaved = job("a", "vision", 1, 4, holds=ALL_FOUR[:2], live=False, resumable=False)
    assert stopped(cluster(unsaved, *things, **users)) == set()
    assert "lose its work" in decide(cluster(unsaved, *things, **users), LATER)["a"].reason
    assert stopped(cluster(replace(unsaved, resumable=True), *things, **users)) == {"a"}


@pytest.mark.parametrize("workers", [1, 2])
def test_an_urgent_job_leaves_a_draining_node_alone_whether_or_not_it_starts(workers):
    held = job("stuck", "vision", holds=["old/0"], resumable=False), job("u", "x", holds=["n/0"], urgent=True)
    other = job("other", "vision", holds=["n/1"], resumable=False)
    urgent = job("urgent", "speech", workers, urgent=True)
    snapshot = cluster(node("old", draining=True), node(gpus=2), *held, other, urgent)
    assert stopped(snapshot) == ({"other"} if workers == 1 else set())


def test_an_urgent_job_takes_from_jobs_that_can_resume_and_then_from_the_one_with_least_to_lose():
    held = [
        job(str(n), "vision", holds=[ALL_FOUR[n]], resumable=n == 3, device_seconds=seconds)
        for n, seconds in enumerate([9000, 10, 500, 9000])
    ]
    snapshot = cluster(node(), *held, job("u", "speech", 2, urgent=True))
    changes = decide(snapshot, NOON)
    assert changes["3"].reason == "It is suspended to make room for urgent job u."
    assert changes["1"].reason == "It is stopped, losing its work, to make room for urgent job u."
    assert devices_of(snapshot) == {"0": ["n/0"], "1": [], "2": ["n/2"], "3": [], "u": ["n/1", "n/3"]}


def test_a_lowered_quota_suspends_even_a_job_on_its_turn_but_not_one_that_cannot_resume():
    on_turn = job("a", "vision", holds=["n/0"], waiting_since=0, held_since=NOON)
    snapshot = cluster(
        node(), on_turn, job("b", "vision", holds=["n/1"], resumable=False), vision=User(quota=1)
    )
    assert decide(snapshot, NOON)["a"].reason == "It is suspended to meet vision's quota of 1."
    assert sizes(snapshot) == {"a": 0, "b": 1}
