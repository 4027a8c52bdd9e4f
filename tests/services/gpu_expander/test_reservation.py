from dataclasses import replace

import pytest

from elastrain_gpu_expander.allocation.fair_share import PATIENCE_SECONDS, TURN_SECONDS
from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import ALL_FOUR, NOON, cluster, job, node, settled, sizes

LATER = NOON + PATIENCE_SECONDS


@pytest.mark.parametrize("owner", ["vision", "speech"])
@pytest.mark.parametrize("quota", [None, 4])
def test_an_endless_stream_of_small_jobs_does_not_starve_a_large_one(owner, quota):
    """Each small job lasts 40 s, and one ends every 10 s, so the node is never empty by chance."""
    first = [job(f"s{n}", "vision", holds=[ALL_FOUR[n]], resumable=False) for n in range(4)]
    large, too_large = job("large", owner, 4, resumable=False), job("five", owner, 5)
    snapshot = cluster(node(), too_large, *first, large, vision=User(quota=quota))
    for tick in range(1, 12):
        now = NOON + 10 * tick
        oldest = next(each for each in snapshot.jobs if each.workers)
        if oldest.id == "large":
            break
        small = job(f"t{tick}", "vision", resumable=False, waiting_since=now)
        jobs = (*(each for each in snapshot.jobs if each is not oldest), small)
        snapshot = settled(replace(snapshot, jobs=jobs), now)
    assert [each.id for each in snapshot.jobs if each.workers] == ["large"]
    assert decide(snapshot, now)["five"].reason.startswith("Needs 5 devices, but ")


def test_only_a_job_that_ends_in_time_or_can_be_taken_off_fills_a_reservation():
    blocker = job("blocker", "vision", holds=["n/0"], resumable=False, seconds_allowed=600)
    limits = {"long": 900, "endless": None, "short": 300}
    late = [
        job(n, "vision", resumable=False, seconds_allowed=s, waiting_since=LATER) for n, s in limits.items()
    ]
    snapshot = cluster(node(), blocker, job("large", "speech", 4), *late, job("resumable", "vision"))

    assert {name for name, size in sizes(snapshot, LATER).items() if size} == {
        "blocker",
        "short",
        "resumable",
    }
    changes = decide(settled(snapshot, LATER), LATER)
    assert changes["large"].reason.endswith("What comes free on n is reserved for it.")
    assert "reserved for job large" in changes["long"].reason
    assert changes["large"].queue_place == 1


def test_a_reservation_closes_only_the_nodes_that_it_needs():
    held = [job(name, "vision", holds=[f"{name}/0"], resumable=False) for name in "xy"]
    small = job("small", "vision", resumable=False, waiting_since=LATER)
    snapshot = cluster(node("x", 2), node("y", 2), *held, job("wide", "speech", gpus=2), small)
    assert [w.node for w in settled(snapshot, LATER).jobs[-1].workers] == ["y"]


def test_jobs_that_cannot_run_side_by_side_take_long_turns():
    snapshot = cluster(node(), job("a", "vision", 4, holds=ALL_FOUR), job("b", "speech", 4))
    holders = []
    for now in (NOON, LATER, LATER + TURN_SECONDS - 1, LATER + TURN_SECONDS, LATER + 2 * TURN_SECONDS - 1):
        snapshot = settled(snapshot, now)
        holders += [each.id for each in snapshot.jobs if each.workers]
    assert holders == ["a", "b", "b", "a", "a"]


def test_a_long_backlog_earns_its_owner_no_more_than_their_share():
    backlog = [job(f"a{n}", "vision", waiting_since=0) for n in range(10)]
    result = sizes(cluster(node(), job("b", "speech", 1, 4, holds=ALL_FOUR), *backlog))
    assert (result.pop("b"), sum(result.values())) == (2, 2)
