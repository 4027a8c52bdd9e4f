"""A user with many jobs: which of them wait so that others can grow."""

from dataclasses import replace

from elastrain_gpu_expander.allocation.fair_share import TURN_SECONDS
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import NOON, cluster, job, measured, node, settled, sizes

LINEAR = measured({1: 1.0, 2: 0.5, 4: 0.25})


def running(count=12, **fields):
    """Each on one device. The first is near its end."""
    known = {"speeds": LINEAR, "device_seconds": 100.0} | fields
    return [
        job(str(n), "ann", 1, 4, holds=[f"n/{n}"], steps_left=1e6 if n else 2e3, **known)
        for n in range(count)
    ]


def test_long_jobs_wait_while_a_short_one_runs_through():
    result = sizes(cluster(node(gpus=12), *running()))
    assert (result["0"], sum(result.values())) == (4, 12)


def test_a_few_jobs_or_those_that_cannot_resume_all_keep_their_minimum():
    assert set(sizes(cluster(node(gpus=8), *running(8))).values()) == {1}
    assert set(sizes(cluster(node(gpus=12), *running(resumable=False))).values()) == {1}


def test_a_job_does_not_wait_for_one_of_lower_priority():
    *jobs, last = running()
    assert sizes(cluster(node(gpus=12), *jobs, replace(last, priority=1)))[last.id] >= 1


def test_another_users_share_is_untouched():
    others = [job(f"b{n}", "bob", holds=[f"m/{n}"], speeds=LINEAR, steps_left=1e7) for n in range(12)]
    result = sizes(cluster(node(gpus=12), node("m", 12), *running(), *others))
    assert all(result[each.id] == 1 for each in others)


def test_a_job_that_was_put_off_gets_its_turn():
    snapshot = settled(cluster(node(gpus=12), *running()))
    later = sizes(snapshot, NOON + TURN_SECONDS + 60)
    assert min(later[each.id] for each in snapshot.jobs if not each.workers) >= 1


def test_a_job_that_has_been_slowed_much_goes_before_a_shorter_one():
    def size_of_the_longer(age):
        known = {"speeds": LINEAR, "logical_workers": 12}
        longer = job("a", "ann", 1, 3, holds=["n/0"], steps_left=4e3, submitted_at=NOON - age, **known)
        return sizes(cluster(node(), longer, job("b", "ann", 1, 3, holds=["n/1"], steps_left=1e3, **known)))[
            "a"
        ]

    assert (size_of_the_longer(100), size_of_the_longer(30_000)) == (1, 3)


def test_a_long_queue_is_not_started_only_to_be_suspended():
    snapshot = cluster(node(gpus=12), *running(), *(job(f"new{n}", "ann") for n in range(40)))
    assert sum(size for name, size in sizes(snapshot).items() if name.startswith("new")) == 6


def test_a_job_that_gives_way_is_told_to_whom():
    changes = decide(cluster(node(gpus=12), *running()), NOON)
    assert "It is suspended to make room for job 0." in {change.reason for change in changes.values()}
