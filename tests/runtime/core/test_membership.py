"""Whoever joins, leaves, dies or hangs, and whenever, the chief ends with the bits that it gets alone."""

import functools
import random
import threading

import numpy as np
import pytest

from elastrain_runtime.core.errors import Drift
from elastrain_runtime.core.exchange import LONG
from tests.runtime.core.kit import Group, Killed, work_of
from tests.support.waiting import wait_for

STEPS = 12


def train(group, parts, padding, before_step=lambda step: None):
    """Two programs, as for two calls to `fit`, with edits by a callback and with validation."""
    results = []
    for step in range(STEPS):
        if step % 8 == 0:
            group.begin(parts, padding)
        before_step(step)
        if edited := [0] * (step % 3 == 2):
            group.replica.state[0] = group.replica.state[0] * np.float32(0.9)
        results.append(group.coordinator.step(work_of(step, parts, padding), edited))
        if step % 4 == 3:
            batches = (work_of(100 + number, 2).part_inputs[0] for number in range(3))
            results += [each[0].tobytes() for each in group.coordinator.measure(batches)]
            group.coordinator.compare_replicas()
    return results, [each.tobytes() for each in group.replica.state]


@functools.cache
def alone(parts, padding):
    with Group() as group:
        return train(group, parts, padding)


def die_in(added, call):
    def before(name):
        if name == call:
            raise Killed

    if added.replica:
        added.replica.before = before


def follow_schedule(seed):
    """Returns the most workers that took a step together."""
    rng = random.Random(seed)
    parts, padding = rng.choice([2, 3, 4, 5, 8]), rng.choice([0, 0, LONG + 5])

    def before_step(step):
        for action in rng.choices(
            ["join", "join late", "leave", "kill", "die", "cut a link"], k=rng.randrange(3)
        ):
            alive = [each for each in group.added if each.thread.is_alive()]
            if action == "join" or not alive:
                group.add_and_wait()
            elif action == "join late":
                group.add()
            elif action == "leave":
                rng.choice(alive).member.must_leave.set()
            elif action == "kill":
                rng.choice(alive).wire.cut()
            elif action == "die":
                die_in(rng.choice(alive), rng.choice(["compute", "commit", "measure"]))
            else:
                rng.choice(rng.choice(alive).wire.links).close()

    with Group(silence=2.0) as group:
        assert train(group, parts, padding, before_step) == alone(parts, padding), f"seed {seed}"
        return max((resize.to_workers for resize in group.coordinator.resizes), default=1)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)], ids=len)
def test_no_schedule_of_joins_leaves_and_kills_changes_a_bit(seeds):
    most = list(map(follow_schedule, seeds))
    assert sum(each >= 3 for each in most) > len(most) / 3


def test_the_sum_is_a_pairwise_tree_over_the_parts():
    """Checkpoints resume to the same bits only as long as it stays so."""

    def pairwise(rows):
        middle = (len(rows) + 1) // 2
        return rows[0] if len(rows) == 1 else pairwise(rows[:middle]) + pairwise(rows[middle:])

    for parts in range(1, 18):
        work = next(w for step in range(99) if (w := work_of(step, parts)).tree.filled == parts)
        with Group() as group:
            group.begin(parts)
            expected = pairwise([group.replica.compute(inputs).sums[0] for inputs in work.part_inputs])
            group.coordinator.step(work)
            assert group.replica.state[1].tobytes() == expected.tobytes()


@pytest.mark.parametrize("padding", [0, LONG])
def test_a_worker_whose_step_blocks_is_dropped_and_the_others_stay(padding):
    thaw = threading.Event()

    def before_step(step):
        if step == 0:
            group.add_and_wait(), group.add_and_wait()
        if step == 2:
            group.added[0].replica.before = lambda call: thaw.wait()

    with Group(silence=5.0) as group:
        assert train(group, 4, padding, before_step) == alone(4, padding)
        assert (group.coordinator.silent_ids, group.coordinator.members) == ([1], [2])
        thaw.set()


def test_a_member_stays_in_from_one_program_to_the_next():
    with Group() as group:
        train(group, 4, 0, lambda step: step == 0 and group.add_and_wait())
        assert [resize[:2] for resize in group.coordinator.resizes] == [(1, 2)]


def test_a_newcomer_that_computes_other_bits_is_turned_away_before_it_counts():
    def before_step(step):
        if step == 1:
            replica = group.add_and_wait().replica
            compute = replica.compute
            replica.compute = lambda inputs: compute([inputs[0] * np.float32(1.000001), inputs[1]])

    with Group() as group:
        assert train(group, 4, 0, before_step) == alone(4, 0)
        assert "other bits" in wait_for(lambda: group.added[0].declined)


@pytest.mark.parametrize("exact", [True, False])
def test_a_drift_stops_an_exact_job_and_is_set_right_in_any_other(exact):
    with Group(exact=exact) as group:
        group.begin(2)
        added = group.add_and_wait()
        group.coordinator.step(work_of(0, 2))
        group.coordinator.compare_replicas()
        added.replica.state[1] = added.replica.state[1] + np.float32(1)
        if exact:
            with pytest.raises(Drift, match="worker 1"):
                group.coordinator.compare_replicas()
        else:
            group.coordinator.compare_replicas()
            group.coordinator.step(work_of(1, 2))
            wait_for(lambda: added.replica.state[1].tobytes() == group.replica.state[1].tobytes())
