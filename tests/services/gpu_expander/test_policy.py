from dataclasses import replace

from elastrain_gpu_expander.model.cluster_index import ClusterIndex
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.placement.plan import Plan
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import (
    ALL_FOUR,
    NOON,
    cluster,
    job,
    measured,
    node,
    nodes_of,
    settled,
    sizes,
)


def test_a_job_grows_onto_idle_devices():
    assert sizes(cluster(node(), job("a", "vision", 1, 4, holds=["n/0"]))) == {"a": 4}


def test_a_newcomer_takes_half_of_a_borrowed_cluster_and_the_chief_stays():
    borrowed = cluster(node(), job("a", "vision", 1, 4, holds=ALL_FOUR), job("b", "speech", 1, 4))
    changes = decide(borrowed, NOON)

    assert changes["a"].stop == [worker.id for worker in borrowed.jobs[0].workers[2:]]
    assert changes["b"].start == []
    assert (
        changes["b"].reason
        == "Needs 1 device; job a holds 4 against its owner's share of 2, and is shrinking."
    )
    assert changes["a"].reason == "It is shrinking to make room for job b."
    assert sizes(borrowed) == {"a": 2, "b": 2}


def test_shares_follow_weights_and_users_not_numbers_of_jobs():
    many = [job(f"a{n}", "vision") for n in range(8)]
    result = sizes(cluster(node(gpus=8), *many, job("b", "speech", 1, 8, live=False), speech=User(weight=3)))
    assert (result.pop("b"), sum(result.values())) == (6, 2)


def test_a_size_that_shortens_no_step_is_not_taken():
    assert sizes(cluster(node(gpus=3), job("a", "vision", 1, 4))) == {"a": 2}
    assert sizes(cluster(node(gpus=3), job("a", "vision", 3, logical_workers=4))) == {"a": 3}


def test_a_quota_holds_even_with_idle_devices_and_is_the_reason():
    limited = settled(cluster(node(), job("a", "vision", 2), job("b", "vision"), vision=User(quota=2)))
    assert [len(each.workers) for each in limited.jobs] == [2, 0]
    assert (
        decide(limited, NOON)["b"].reason
        == "Needs 1 device, and vision's jobs already take 2 of a quota of 2."
    )


def test_a_lowered_quota_or_range_shrinks_a_job():
    assert sizes(cluster(node(), job("a", "vision", 1, 4, holds=ALL_FOUR), vision=User(quota=1))) == {"a": 1}
    assert sizes(cluster(node(), job("a", "vision", 1, 2, holds=ALL_FOUR, logical_workers=4))) == {"a": 2}


def test_shrinking_comes_before_suspending():
    elastic, rigid = job("a", "vision", 1, 3, holds=ALL_FOUR[:3]), job("b", "vision", holds=["n/3"])
    assert sizes(cluster(node(), elastic, rigid, job("c", "speech"))) == {"a": 2, "b": 1, "c": 1}


def test_only_a_job_that_can_resume_is_suspended():
    def with_two_jobs(resumable):
        held = [job(name, "vision", holds=[f"n/{n}"], resumable=resumable) for n, name in enumerate("ab")]
        return cluster(node(gpus=2), *held, job("c", "speech"))

    assert sizes(with_two_jobs(resumable=True)) == {"a": 1, "b": 0, "c": 1}
    assert sizes(with_two_jobs(resumable=False)) == {"a": 1, "b": 1, "c": 0}
    assert (
        decide(with_two_jobs(False), NOON)["c"].reason
        == "Needs 1 device, with 0 free; job a holds 1 against its owner's share of 1, "
        "job b holds 1 against its owner's share of 1."
    )


def test_nobody_is_cut_for_a_job_that_still_would_not_fit():
    pinned = job("b", "vision", holds=["n/3"], resumable=False)
    changes = decide(
        cluster(node(), job("a", "vision", 1, 3, holds=ALL_FOUR[:3]), pinned, job("c", "speech", 4)), NOON
    )
    assert not any(change.stop for change in changes.values())


def test_priority_orders_only_a_users_own_jobs():
    assert sizes(cluster(node(gpus=1), job("a", "vision"), job("b", "vision", priority=3))) == {
        "a": 0,
        "b": 1,
    }
    assert sizes(cluster(node(gpus=1), job("a", "vision"), job("b", "speech", priority=3))) == {
        "a": 1,
        "b": 0,
    }


def test_a_restart_job_stops_all_of_its_workers_to_change_size():
    small = cluster(node(), job("a", "vision", 1, 3, holds=["n/0"], live=False))
    assert decide(small, NOON)["a"].stop == [small.jobs[0].workers[0].id]
    assert sizes(small) == {"a": 3}


def test_workers_stay_on_one_node_and_an_exact_job_on_one_type():
    (placed,) = settled(cluster(node("small", 1), node("large", 4), job("a", "vision", 2))).jobs
    assert {worker.node for worker in placed.workers} == {"large"}
    mixed = [node("old", 2, kind="NVIDIA A10"), node("new", 2, kind="NVIDIA A100-SXM4-80GB")]
    assert sizes(cluster(*mixed, job("a", "vision", 1, 4))) == {"a": 2}
    alike_in_speed = mixed[0], node("new", 2, kind="Tesla V100")
    assert sizes(cluster(*alike_in_speed, job("a", "vision", 1, 4))) == {"a": 2}
    assert sizes(cluster(*alike_in_speed, job("a", "vision", 1, 4, exact=False))) == {"a": 4}
    assert sizes(cluster(*mixed, job("a", "vision", 1, 4, exact=False, gpu_types=("a10",)))) == {"a": 2}


def test_cpus_limit_workers_and_are_the_reason():
    busy = settled(cluster(node(cpus=4), job("a", "vision", cpus=3), job("b", "speech", gpus=0, cpus=2)))
    assert sum(len(each.workers) for each in busy.jobs) == 1
    assert any("CPUs for each worker" in change.reason for change in decide(busy, NOON).values())


def test_yesterdays_heavy_user_gets_less_today_but_a_minute_of_use_moves_nothing():
    def after_holding(recent_devices):
        both = job("a", "vision", 1, 6, live=False), job("b", "speech", 1, 6, live=False)
        return sizes(cluster(node(gpus=6), *both, vision=User(recent_devices=recent_devices)))

    assert after_holding(3.0) == {"a": 2, "b": 4}
    assert after_holding(0.003) == {"a": 3, "b": 3}


def test_an_odd_device_does_not_change_hands_on_a_near_tie():
    held = job("a", "vision", 1, 2, holds=["n/0", "n/1"]), job("b", "speech", 1, 2, holds=["n/2"])
    assert sizes(cluster(node(gpus=3), *held, vision=User(recent_devices=0.1))) == {"a": 2, "b": 1}


def test_an_urgent_job_shrinks_others_before_it_stops_one_that_cannot_resume():
    others = job("a", "vision", 1, 3, holds=ALL_FOUR[:3]), job("b", "vision", holds=["n/3"], resumable=False)
    assert sizes(cluster(node(), *others, job("c", "speech", 2, urgent=True))) == {"a": 1, "b": 1, "c": 2}
    assert sizes(cluster(node(), *others, job("c", "speech", 3, urgent=True))) == {"a": 0, "b": 1, "c": 3}
    assert sizes(cluster(node(), *others, job("c", "speech", 4, urgent=True))) == {"a": 0, "b": 0, "c": 4}


def test_a_growth_that_made_a_job_slower_is_undone_and_not_tried_again():
    grown = cluster(node(), job("a", "vision", 1, 4, holds=ALL_FOUR, speeds=measured({1: 1, 2: 0.6, 4: 0.9})))
    assert (
        decide(grown, NOON)["a"].reason == "It is shrinking to 2 workers, since more did not make it faster."
    )
    assert sizes(grown) == {"a": 2}
    assert "more would not make it faster" in decide(settled(grown), NOON)["a"].reason


def test_of_a_users_jobs_the_one_near_its_end_gets_the_devices():
    def with_steps_left(a, b):
        known = {"speeds": measured({1: 1.0}), "logical_workers": 12}
        first = job("a", "vision", 1, 3, holds=["n/0"], steps_left=a, **known)
        return sizes(cluster(node(), first, job("b", "vision", 1, 3, holds=["n/1"], steps_left=b, **known)))

    assert with_steps_left(1e3, 1e6) == {"a": 3, "b": 1}
    assert with_steps_left(1e6, 1e3) == {"a": 1, "b": 3}


def test_a_restart_is_left_out_when_its_pause_outweighs_its_gain():
    def size_with(steps_left):
        known = {"speeds": measured({1: 1.0, 2: 0.5}), "steps_left": steps_left, "start_seconds": 120}
        return sizes(cluster(node(), job("a", "vision", 1, 2, holds=["n/0"], live=False, **known)))["a"]

    assert (size_with(200), size_with(2000)) == (1, 2)


def test_a_restart_job_rests_after_a_start_unless_its_owner_asks():
    fresh = job("a", "vision", 1, 4, holds=["n/0"], live=False, sized_at=NOON - 5)
    assert sizes(cluster(node(), fresh)) == {"a": 1}
    assert sizes(cluster(node(), fresh), NOON + 60) == {"a": 4}
    assert sizes(cluster(node(), replace(fresh, sized_at=0))) == {"a": 4}


def test_a_long_job_is_moved_aside_so_that_a_scattered_one_gets_a_node_to_itself():
    speeds = measured({1: 1.0, 2: 0.5, (2, 2): 2.0})
    scattered = job("a", "vision", 2, holds=["x/0", "y/0"], speeds=speeds, steps_left=1000)
    others = [job(name, "vision", holds=[f"{name}/1"], speeds=speeds, steps_left=1e5) for name in "xy"]
    placed = nodes_of(cluster(node("x", 2), node("y", 2), scattered, *others))
    assert placed == {"a": ["x", "x"], "x": ["y"], "y": ["y"]}


def test_a_job_starts_on_the_fastest_type_and_only_an_inexact_one_moves_to_it():
    mixed = node("old", 1, kind="Tesla K80"), node("new", 1, kind="Tesla V100-SXM2")
    assert nodes_of(cluster(*mixed, job("a", "vision"))) == {"a": ["new"]}
    slow = job("a", "vision", holds=["old/0"], speeds=measured({1: 1.0}, "Tesla K80"))
    assert nodes_of(cluster(*mixed, replace(slow, device_type="Tesla K80"))) == {"a": ["old"]}
    assert nodes_of(cluster(*mixed, replace(slow, exact=False))) == {"a": ["new"]}


def test_a_scarce_type_is_shared_though_other_devices_are_idle():
    holder = job("a", "vision", 1, 2, holds=["new/0", "new/1"], device_type="V100")
    mixed = node("old", 4), node("new", 2, kind="V100")
    assert sizes(cluster(*mixed, holder, job("b", "speech", gpu_types=("V100",)))) == {"a": 1, "b": 1}


def test_a_drain_moves_what_can_move_and_keeps_a_chief_that_is_elsewhere():
    spread = job("a", "vision", 1, 2, holds=["new/0", "n/0"])
    whole, stuck = job("b", "vision", holds=["n/1"]), job("c", "vision", holds=["n/2"], resumable=False)
    draining = cluster(node(draining=True), node("new"), spread, whole, stuck)
    changes = decide(draining, NOON)

    assert changes["a"].stop == [spread.workers[1].id]
    assert changes["b"].reason == "It is leaving n, which is being drained."
    assert "a move would lose its work" in changes["c"].reason
    assert nodes_of(draining) == {"a": ["new", "new"], "b": ["new"], "c": ["n"]}


def test_places_in_the_queue_alternate_between_users_and_leave_out_what_never_fits():
    waiting = [job(name, user) for name, user in zip("bcd", ["vision", "vision", "speech"], strict=True)]
    holder = job("a", "vision", holds=["n/0"], resumable=False)
    changes = decide(cluster(node(gpus=1), holder, *waiting, job("e", "speech", 2)), NOON)
    assert [changes[name].queue_place for name in "abcde"] == [0, 2, 3, 1, 0]


def test_a_job_is_not_restarted_for_another_only_to_get_the_same_place_back():
    holder = job("a", "speech", holds=["n/0"], live=False, cpus=2, priority=3)
    wide = job("b", "vision", 2, 4, gpus=0, live=False)
    users = {"vision": User(3, recent_devices=2), "speech": User(quota=1)}
    snapshot = settled(cluster(node(gpus=3, cpus=6), holder, wide, **users))
    late = job("c", "speech", 2, 4, gpus=0, speeds=measured({1: 1.0}))
    assert sum(sizes(replace(snapshot, jobs=(*snapshot.jobs, late))).values()) == 5


def test_a_worker_is_not_stopped_to_start_another_in_its_place():
    spread = job("a", "vision", 1, 2, holds=["n/0", "n/1"])
    plan = Plan(ClusterIndex(cluster(node(), spread), NOON, Occupancy([spread], 4)))
    plan.assign(spread, spread.workers[:1])
    plan.add(spread, {"n": 1}, ("T4",))
    plan.keep_instead_of_replacing(spread)
    assert plan.planned["a"] == list(spread.workers)
