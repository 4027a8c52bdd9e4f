"""Every job that fits the cluster starts, whatever else waits."""

from dataclasses import replace

import pytest

from elastrain_gpu_expander.model.snapshot import Device, Node, User
from elastrain_gpu_expander.model.throughput import Shape, Speeds
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import ALL_FOUR, NOON, cluster, job, node, nodes_of, settled, sizes


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("waited", [1, 600])
def test_a_large_job_starts_once_the_running_jobs_of_an_older_backlog_have_ended(waited, resumable):
    backlog = [job(f"a{n}", "vision", resumable=False, waiting_since=NOON - waited) for n in range(60)]
    snapshot = settled(cluster(node(gpus=3), *backlog, speech=User()))
    large = job("large", "speech", 3, live=False, resumable=resumable)
    snapshot = settled(replace(snapshot, jobs=(*snapshot.jobs, large)))
    for second in (1, 2, 3):
        snapshot = settled(replace(snapshot, jobs=snapshot.jobs[1:]), NOON + second)
    assert [each.id for each in snapshot.jobs if each.workers] == ["large"]


def test_a_newcomer_may_pass_a_large_job_that_has_only_just_begun_to_wait():
    holder = job("holder", "vision", holds=["n/0"], resumable=False)
    small = job("small", "vision", resumable=False, waiting_since=NOON + 1)
    assert sizes(cluster(node(), holder, job("large", "speech", 4), small), NOON + 1)["small"] == 1


def test_a_job_that_waits_for_one_node_does_not_cost_another_its_reservation():
    held = [job(name, "vision", holds=[f"{name}/0"], resumable=False) for name in "xy"]
    waiting = job("first", "speech", gpu_types=("V100",)), job("second", "audio", 2, gpu_types=("T4",))
    small = job("small", "vision", resumable=False)
    snapshot = settled(cluster(node("x", 1, kind="V100"), node("y", 2), *held, *waiting, small), NOON + 60)
    changes = decide(snapshot, NOON + 60)
    assert changes["first"].reason.endswith("on x is reserved for it.")
    assert changes["second"].reason.endswith("on y is reserved for it.")
    assert "reserved for job second" in changes["small"].reason


def test_a_clock_that_was_set_back_does_not_delay_a_reservation():
    holder = job("holder", "vision", holds=["n/0"], resumable=False)
    changes = decide(cluster(node(), holder, job("large", "speech", 4)), NOON - 7200)
    assert changes["large"].reason.endswith("is reserved for it.")


def test_urgent_jobs_that_find_no_room_do_not_hold_up_one_that_can():
    held = job("a", "vision", holds=["n/0"], urgent=True), job("b", "vision", holds=["n/1"], resumable=False)
    hopeless = [job(f"wide{n}", "speech", 2, cpus=n + 1, urgent=True) for n in range(20)]
    result = sizes(cluster(node(gpus=2), *held, *hopeless, job("fits", "speech", urgent=True)))
    assert {name for name, size in result.items() if size} == {"a", "fits"}


def test_a_job_below_its_minimum_takes_each_device_as_it_comes_free():
    borrowers = [job(f"b{n}", "speech", holds=[ALL_FOUR[n]], resumable=False) for n in (1, 2, 3)]
    backlog = [job(f"c{n}", "speech", resumable=False, waiting_since=0) for n in range(9)]
    snapshot = cluster(node(), *borrowers, job("a", "vision", 4, holds=["n/0"], resumable=False), *backlog)
    assert "1 of at least 4 workers; it grows as soon as" in decide(snapshot, NOON)["a"].reason
    grown = []
    for _ in borrowers:
        snapshot = settled(replace(snapshot, jobs=snapshot.jobs[1:]))
        grown += [len(each.workers) for each in snapshot.jobs if each.id == "a"]
    assert grown == [2, 3, 4]


def test_a_node_for_admins_takes_no_other_job_and_counts_in_no_other_share():
    barred = {"barred_nodes": frozenset({"open"})}
    machines = node("open"), node("n")
    jobs = job("a", "vision", 1, 4, holds=ALL_FOUR, **barred), job("b", "speech", 1, 4, **barred)
    large = job("large", "audio", 5, waiting_since=0, **barred)
    snapshot = cluster(*machines, *jobs, large, job("own", "admin", 4))
    assert nodes_of(snapshot) == {"a": ["n"] * 2, "b": ["n"] * 2, "large": [], "own": ["open"] * 4}
    assert "open cannot keep users apart" in decide(snapshot, NOON)["large"].reason


def test_jobs_that_each_need_another_node_all_start_and_one_that_none_suits_is_told_why():
    def only_without(*lacks):
        return {"barred_nodes": frozenset(name for name, _ in lacks), "lacks": frozenset(lacks)}

    snapshot = cluster(
        node("disk"),
        node("podman"),
        job("image", "vision", 1, 8, **only_without(("disk", "containers"))),
        job("mounts", "speech", 1, 8, **only_without(("podman", "mounts"))),
        job("both", "audio", **only_without(("disk", "containers"), ("podman", "mounts"))),
    )
    assert nodes_of(snapshot) == {"image": ["podman"] * 4, "mounts": ["disk"] * 4, "both": []}
    reason = decide(snapshot, NOON)["both"].reason
    assert "disk cannot run an image" in reason and "podman cannot give its mounts" in reason
    assert "apart" not in reason


@pytest.mark.parametrize("pinned_node", ["", "n"])
def test_a_revoked_users_job_runs_on_but_none_starts(pinned_node):
    jobs = job("a", "gone", holds=["n/0"], pinned_node=pinned_node), job("b", "gone", pinned_node=pinned_node)
    snapshot = cluster(node(leased=bool(pinned_node)), *jobs, gone=User(revoked=True))
    assert sizes(snapshot) == {"a": 1, "b": 0}
    assert "its owner's token is revoked" in decide(snapshot, NOON)["b"].reason


def test_a_job_that_has_all_that_it_can_ever_get_says_so():
    def reason(low, high, **users):
        return decide(cluster(node(), job("a", "vision", low, high, holds=ALL_FOUR), **users), NOON)[
            "a"
        ].reason

    assert reason(1, 16).endswith("is more than the cluster allows.")
    assert reason(1, 16, vision=User(quota=4)).endswith("is more than vision's quota of 4 allows.")
    assert reason(8, 8) == "It has 4 of at least 8 workers; that is more than the cluster allows."


def test_a_start_changes_no_reason_far_back_in_the_queue():
    snapshot = settled(cluster(node(), *(job(str(n), "vision", resumable=False) for n in range(100))))
    before, after = decide(snapshot, NOON), decide(settled(replace(snapshot, jobs=snapshot.jobs[1:])), NOON)
    assert max(int(name) for name in after if after[name].reason != before[name].reason) < 25
    assert after["99"].reason == "Needs 1 device, and waits for the jobs ahead of it in the queue."


@pytest.mark.parametrize(("variant", "card"), [("NVIDIA A10G", "A10"), ("Tesla V100S-PCIE-32GB", "V100")])
def test_a_variant_of_a_card_is_rated_as_that_card(variant, card):
    seconds = [Speeds().step_seconds(Shape(name, 1, 1), 0) for name in (variant, card, "T4")]
    assert seconds[0] == seconds[1] < seconds[2]


@pytest.mark.parametrize("kinds", [("V100", "T4"), ("T4", "T4")])
def test_jobs_that_wait_for_busy_nodes_do_not_keep_a_later_one_from_reserving_another(kinds):
    """Twelve users wait for the only node that has CPUs enough for them, where a job runs without end."""
    machines = node("x", 1, kind=kinds[0]), node("n", 2, cpus=2, kind=kinds[1])
    held = job("endless", "vision", holds=["x/0"], resumable=False)
    stuck = [job(f"stuck{n}", f"user{n}", cpus=8, waiting_since=NOON - 600) for n in range(12)]
    large = job("large", "speech", 2, resumable=False, waiting_since=NOON - 60)
    small = [job(f"small{n}", "audio", resumable=False) for n in range(9)]
    first = job("first", "audio", holds=["n/0"], resumable=False)
    snapshot = settled(cluster(*machines, first, held, *stuck, large, *small))
    assert sizes(replace(snapshot, jobs=snapshot.jobs[1:]))["large"] == 2


def test_shares_that_pass_the_quota_on_the_only_cards_that_can_hold_them_reserve_nothing():
    large = Node("large", 8, (Device("large/0", "A100", 80, memory_bytes=80),))
    over = job("over", "vision", 4, share=12, waiting_since=NOON - 600)
    snapshot = cluster(large, node(), over, job("b", "speech", 2, resumable=False), vision=User(quota=2))
    assert sizes(snapshot) == {"over": 0, "b": 2}
    assert decide(snapshot, NOON)["over"].reason.endswith("but vision's quota is 2.")
    assert sizes(replace(snapshot, users=snapshot.users | {"vision": User(quota=3)}))["over"] == 4
