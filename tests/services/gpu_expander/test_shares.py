"""Jobs that share cards. Each card has 16 bytes."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander.allocation.fair_share import PATIENCE_SECONDS
from elastrain_gpu_expander.model.snapshot import Regrant, User
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import (
    ALL_FOUR,
    NOON,
    carried_out,
    cluster,
    devices_of,
    job,
    node,
    nodes_of,
    settled,
    sizes,
)

LATER = NOON + PATIENCE_SECONDS


def shares(count, size, user="vision", **fields):
    return [job(f"{user[0]}{n}", user, share=size, **fields) for n in range(count)]


def on_each_device(snapshot):
    held = [device for devices in devices_of(snapshot).values() for device in devices]
    return sorted(map(held.count, set(held)))


@pytest.mark.parametrize(
    ("fields", "terms"),
    [
        ({"share": 4}, (6, 4, True)),
        ({"share": 14}, (15, 14, False)),
        ({}, (15, 0, False)),
        ({"auto": True}, (15, 13, False)),
        ({"share": 4, "may_share": False}, (15, 4, False)),
        ({"share": 4, "gpus": 2}, (6, 4, True)),
        ({"share": 4, "gpus": 0}, (0, 0, False)),
    ],
)
def test_the_grant_and_the_cap_follow_from_the_need(fields, terms):
    (place,) = decide(cluster(node(offers=[15, 15], overhead=2), job("a", "x", **fields)), NOON)["a"].start
    assert (place.grant_bytes, place.cap_bytes, place.shared) == terms


def test_overheads_count_and_the_job_left_over_is_told_of_memory():
    full = settled(cluster(node(gpus=1, overhead=1), *shares(4, 4)))
    assert [len(each.workers) for each in full.jobs] == [1, 1, 1, 0]
    assert "too little memory" in decide(full, NOON)["v3"].reason


def test_a_card_takes_only_so_many_jobs_and_a_users_next_one_waits_without_suspending_them():
    full = settled(replace(cluster(node(gpus=1), *shares(3, 1)), jobs_per_card=2), LATER)
    assert [len(each.workers) for each in full.jobs] == [1, 1, 0]
    assert "already hold 2 jobs" in decide(full, LATER)["v2"].reason


def test_shares_spread_while_cards_are_idle_unless_told_to_pack():
    two_nodes = node("x", 2), node("y", 1)
    assert on_each_device(cluster(*two_nodes, *shares(4, 4))) == [1, 1, 2]
    assert on_each_device(replace(cluster(*two_nodes, *shares(4, 4)), pack=True)) == [4]


def test_two_workers_of_a_job_never_share_a_card():
    assert on_each_device(replace(cluster(node(gpus=2), job("a", "x", 1, 4, share=2)), pack=True)) == [1, 1]


def test_a_card_whose_offer_fell_keeps_its_jobs_and_takes_no_more():
    snapshot = cluster(node(offers=[6]), *shares(2, 4, holds=["n/0"]), job("new", "speech", share=1))
    assert not any(change.start for change in decide(snapshot, NOON).values())
    assert sizes(replace(snapshot, jobs=snapshot.jobs[:2])) == {"v0": 1, "v1": 1}


def test_a_card_that_others_have_mostly_filled_takes_shares_but_no_whole_job():
    snapshot = cluster(node(offers=[5]), job("whole", "vision"), job("small", "vision", share=4))
    assert sizes(snapshot) == {"whole": 0, "small": 1}
    assert "outside the cluster, and the driver, hold too much" in decide(snapshot, NOON)["whole"].reason
    assert sizes(cluster(node(offers=[5]), job("a", "vision", holds=["n/0"]))) == {"a": 1}


def test_a_lost_card_takes_nothing_and_is_left():
    snapshot = cluster(node(gpus=2, lost=[0]), job("a", "vision", holds=["n/0"]), job("b", "speech", 2))
    changes = decide(snapshot, NOON)
    assert changes["a"].reason == "It is leaving n/0, which was lost."
    assert changes["b"].reason.endswith("The driver has lost 1 device.")
    assert devices_of(snapshot) == {"a": ["n/1"], "b": []}


def test_a_quota_counts_a_share_as_its_fraction():
    limited = settled(cluster(node(), *shares(4, 5), vision=User(quota=1)))
    assert [len(each.workers) for each in limited.jobs] == [1, 1, 1, 0]
    assert decide(limited, NOON)["v3"].reason.endswith("already take 0.94 of a quota of 1.")


def test_fair_shares_count_fractions_too():
    result = sizes(cluster(node(), job("a", "speech", 1, 4, holds=ALL_FOUR, live=False), *shares(12, 4)))
    assert (result.pop("a"), sum(result.values())) == (2, 8)


def test_a_small_share_waits_for_its_turn_at_another_users_only_card():
    snapshot = cluster(node(gpus=1), job("a", "speech", holds=["n/0"]), job("b", "vision", share=1))
    assert sizes(snapshot) == {"a": 1, "b": 0}
    assert sizes(snapshot, LATER) == {"a": 0, "b": 1}


def test_a_thinly_spread_job_shrinks_at_once_for_a_whole_one():
    spread = job("a", "vision", 1, 4, holds=ALL_FOUR, share=4, logical_workers=12)
    assert sizes(cluster(node(), spread, job("b", "speech"))) == {"a": 3, "b": 1}


def test_spread_shares_move_together_to_clear_a_card():
    spread = [job(name, "vision", holds=[f"n/{n}"], share=4) for n, name in enumerate("ab")]
    placed = devices_of(cluster(node(gpus=2), *spread, job("whole", "speech")), LATER)
    assert placed["a"] == placed["b"] != placed["whole"] != []


@pytest.mark.parametrize("resumable", [False, True])
def test_a_stream_of_shares_does_not_starve_a_whole_job(resumable):
    """Each share has waited long enough to earn a turn, and the card is never empty by chance."""
    first = shares(3, 4, holds=["n/0"], resumable=False)
    snapshot = cluster(node(gpus=1), *first, job("whole", "speech"))
    for tick in range(2, 6):
        now = NOON + 60 * tick
        oldest = next(each for each in snapshot.jobs if each.workers)
        if oldest.id == "whole":
            break
        small = job(f"t{tick}", f"user{tick}", share=4, resumable=resumable, waiting_since=now - 40)
        jobs = (*(each for each in snapshot.jobs if each is not oldest), small)
        snapshot = settled(cluster(*snapshot.nodes, *jobs), now)
    assert [each.id for each in snapshot.jobs if each.workers] == ["whole"]


def learnt(name, holds, **fields):
    """It holds whole cards, and has found that it needs 3 bytes of each."""
    return job(name, "vision", 1, len(holds), holds=holds, **{"auto": True, "needed_bytes": 3} | fields)


def test_an_auto_job_gives_up_memory_for_a_waiting_one_and_nobody_is_stopped():
    snapshot = cluster(node(gpus=1, overhead=1), learnt("a", ["n/0"]), job("b", "speech", share=8))
    changes = decide(snapshot, LATER)
    assert changes["a"].regrants == [Regrant(snapshot.jobs[0].workers[0].id, 4, 3)]
    assert changes["b"].reason.endswith("and is giving up memory that it does not need.")
    assert not (changes["a"].stop or changes["b"].start)

    meanwhile = carried_out(snapshot, changes)
    assert not any(change.acts for change in decide(meanwhile, LATER).values())
    assert devices_of(meanwhile, LATER) == {"a": ["n/0"], "b": ["n/0"]}


def test_a_successors_room_is_kept_and_it_gets_no_second_start():
    snapshot = cluster(node(gpus=1), learnt("a", ["n/0"]), job("b", "speech", share=8))
    meanwhile = replace(carried_out(snapshot, decide(snapshot, NOON)), nodes=(node(gpus=2),))
    assert not decide(meanwhile, LATER)["a"].acts


def test_only_the_workers_in_the_way_are_tightened_and_before_anyone_shrinks():
    changes = decide(cluster(node(), learnt("a", ALL_FOUR), job("b", "speech", share=8)), NOON)
    assert (len(changes["a"].regrants), changes["a"].stop) == (1, [])


@pytest.mark.parametrize(
    "things",
    [
        pytest.param([node(gpus=1), learnt("a", ["n/0"])], id="nobody waits"),
        pytest.param([node(gpus=2), learnt("a", ["n/0"]), job("b", "x", share=8)], id="a card is idle"),
        pytest.param([node(gpus=1), learnt("a", ["n/0"]), job("b", "x", share=14)], id="too little is freed"),
        pytest.param([node(gpus=1), learnt("a", ["n/0"]), job("b", "x")], id="a whole card is wanted"),
        pytest.param([node(gpus=1, cpus=1), learnt("a", ["n/0"]), job("b", "x", share=8)], id="no CPU"),
        pytest.param(
            [node(gpus=1), learnt("a", ["n/0"], resumable=False), job("b", "x", share=8)], id="no checkpoint"
        ),
        pytest.param(
            [node(gpus=2), learnt("a", ["n/0"]), job("b", "x", 1, 2, holds=["n/1"], share=8)],
            id="only growth",
        ),
    ],
)
def test_no_grant_is_tightened_where_that_starts_no_job(things):
    assert not any(change.regrants for change in decide(cluster(*things), NOON).values())


def test_a_grant_is_tightened_to_free_its_owners_quota():
    snapshot = cluster(node(), learnt("a", ["n/0"]), job("b", "vision", share=8), vision=User(quota=1))
    assert sizes(snapshot) == {"a": 1, "b": 1}


def test_host_memory_limits_workers_and_is_the_reason():
    two = job("a", "vision", memory_bytes=6), job("b", "vision", memory_bytes=6)
    busy = settled(cluster(node(memory_bytes=10), *two))
    assert [len(each.workers) for each in busy.jobs] == [1, 0]
    assert "6B of host memory" in decide(busy, NOON)["b"].reason
    assert sizes(cluster(node(), *two)) == {"a": 1, "b": 1}


def test_packing_puts_a_hungry_job_where_it_leaves_the_cards_enough_cpus():
    typical = job("typical", "vision", holds=["other/0"], cpus=4)
    machines = node("lean", 2, cpus=8), node("rich", 4, cpus=64), node("other", 1)
    snapshot = cluster(*machines, typical, job("hungry", "vision", cpus=8))
    assert nodes_of(replace(snapshot, pack=True))["hungry"] == ["rich"]


def test_a_later_share_does_not_push_its_owners_running_job_out_of_the_quota():
    """A third user's job is due one of its devices, but no node has the CPUs for that job."""
    machines = node(gpus=3, cpus=4), node("plain", 0, cpus=8)
    running = job("a", "vision", 2, holds=["n/0", "n/1"], live=False)
    others = job("b", "speech", holds=["n/2"], share=4, resumable=False), job("c", "audio", cpus=4)
    snapshot = cluster(*machines, running, *others, job("d", "vision", share=4), vision=User(quota=2))
    assert not decide(snapshot, NOON)["a"].stop


def test_two_shares_that_restart_to_resize_do_not_push_each_other_out_for_ever():
    machines = node("m", cpus=8, offers=[5, 16]), node(cpus=8, offers=[5, 10, 16, 15])
    restarts = {"live": False, "sized_at": NOON, "held_since": NOON}
    first = job("first", "ann", 1, 5, ["n/1", "n/3", "m/1"], 3, cpus=2, priority=2, **restarts)
    second = job("second", "ann", 3, 5, ["n/1", "n/3", "n/2", "m/1", "m/0"], 5, priority=1, **restarts)
    other = job("other", "ann", holds=["n/0"], share=3, priority=2)
    snapshot = replace(cluster(*machines, first, other, second), jobs_per_card=2)
    for tick in range(1, 12):
        snapshot = settled(snapshot, NOON + 31 * tick)
        assert all(each.workers for each in snapshot.jobs)
    assert max(each.sized_at for each in snapshot.jobs) < NOON + 200
