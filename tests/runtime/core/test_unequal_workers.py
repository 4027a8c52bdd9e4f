"""Workers of unequal speed, and of other types of device than the chief's."""

import threading
from collections import Counter

import numpy as np
import pytest

from elastrain_runtime.core import balance
from elastrain_runtime.core.balance import Balance
from elastrain_runtime.core.replica import Result
from elastrain_runtime.core.tree_sum import Tree
from tests.runtime.core.kit import Group, Regression, work_of

STEPS = 60


def full_work(step, parts, padding=0):
    """Of the steps that have a row for every part."""
    works = (work_of(1000 * step + n, parts, padding) for n in range(1000))
    return next(work for work in works if work.tree.filled == parts)


def train(group, parts, padding=0, make=work_of):
    results = [group.coordinator.step(make(step, parts, padding)) for step in range(STEPS)]
    return results, [each.tobytes() for each in group.replica.state]


def alone(parts, padding=0, make=work_of):
    with Group() as group:
        group.begin(parts, padding)
        return train(group, parts, padding, make)


def settled_counts(parts, slowness, noise=0.0):
    record, rng, members = Balance(), np.random.default_rng(0), range(1, len(slowness))
    seen = []
    for _ in range(200):
        tree = record.shared_out(Tree(parts, parts), members)
        seen.append(counts := [len(tree.parts_of(len(slowness), rank)) for rank in range(len(slowness))])
        seconds = np.multiply(counts, slowness) * rng.uniform(1 - noise, 1 + noise, len(counts))
        record.note(tree, seconds[0], dict(zip(members, seconds[1:], strict=True)))
    assert all(each == seen[-1] for each in seen[10:])
    return seen[-1]


@pytest.mark.parametrize(
    ("parts", "slowness", "counts"),
    [(12, [1, 2], [8, 4]), (12, [2, 1], [4, 8]), (7, [1, 2, 4], [4, 2, 1]), (4, [1, 50], [3, 1])],
)
def test_parts_follow_speeds(parts, slowness, counts):
    assert settled_counts(parts, slowness) == counts


def test_noise_among_equals_moves_no_part():
    assert settled_counts(32, [1, 1, 1, 1], noise=0.05) == [8, 8, 8, 8]


@pytest.mark.parametrize("padding", [0, 2**15])
@pytest.mark.parametrize("make", [work_of, full_work])
def test_a_slow_worker_gets_fewer_parts_and_the_bits_stay(monkeypatch, padding, make):
    """Each thread has a clock of its own, on which the first added worker's parts take four times as long."""
    clocks, computed = Counter(), Counter()
    monkeypatch.setattr(balance, "perf_counter", lambda: clocks[threading.get_ident()])

    def taking(name, seconds):
        def before(call):
            clocks[threading.get_ident()] += seconds * (call == "compute")
            computed[name] += call == "compute"

        return before

    with Group() as group:
        group.begin(9, padding)
        group.replica.before = taking("chief", 1)
        group.add_and_wait().replica.before = taking("slow", 4)
        group.add_and_wait().replica.before = taking("fast", 1)
        assert train(group, 9, padding, make) == alone(9, padding, make)
        computed.clear()
        group.coordinator.step(full_work(0, 9, padding))
    assert computed == {"chief": 4, "slow": 1, "fast": 4}


class OtherKernelForSomeShapes(Regression):
    def compute(self, inputs):
        sums, rows, _ = super().compute(inputs)
        return Result([np.nextafter(sums[0], 9), sums[1]] if len(inputs[0]) == 1 else sums, rows)


class OtherOptimizer(Regression):
    def commit(self, total, inputs):
        super().commit(total, inputs)
        self.state[0] = np.nextafter(self.state[0], np.float32(9))


@pytest.mark.parametrize("kind", [Regression, OtherKernelForSomeShapes, OtherOptimizer])
def test_a_worker_on_another_type_stays_only_while_it_gives_the_chiefs_bits(kind):
    def make(step, parts, padding):  # the first part, which every newcomer shows, never has a single row
        works = (work_of(1000 * step + n, parts) for n in range(1000))
        return next(work for work in works if len(work.part_inputs[0][0]) > 1)

    with Group(lambda recipe: kind(), of_other_types=True) as group:
        group.begin(4)
        added = group.add_and_wait()
        assert train(group, 4, make=make) == alone(4, make=make)
        assert group.coordinator.members == [added.id] * (kind is Regression)
    assert bool(added.declined) == (kind is not Regression)
