"""Shares a batch's parts among workers of unequal speed, so that all end at about the same time."""

import heapq
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter

from elastrain_runtime.core.tree_sum import Tree
from elastrain_runtime.core.vectors import Vector, Vectors

_SAMPLES = 7
_LATER_TURNS_TO_A_SAMPLE = 5  # odd, since forward and backward passes may take turns
_LEAST_GAIN = 1.1
"""Of the step. Below it, noise would move parts to and fro."""
_SHORTEST_SECONDS = 0.001
"""Of a worker's share. The time of a shorter one tells more of the interpreter than of the device."""


def counts_for(parts: int, seconds: Sequence[float]) -> tuple[int, ...]:
    """The counts that end soonest, from each worker's time for a part. Each gets one, to stay measured."""
    counts, ends = [1] * len(seconds), [(2 * each, rank) for rank, each in enumerate(seconds)]
    heapq.heapify(ends)
    for _ in range(parts - len(seconds)):
        end, rank = ends[0]
        counts[rank] += 1
        heapq.heapreplace(ends, (end + seconds[rank], rank))
    return tuple(counts)


class Stopwatch:
    """Times a worker's own parts, without its waits for others."""

    def __init__(self, vectors: Vectors, is_on: bool) -> None:
        self._vectors, self._is_on = vectors, is_on
        self._began = self.seconds = 0.0

    def start(self) -> None:
        self._began = perf_counter()

    def stop(self, results: Sequence[Vector]) -> None:
        if self._is_on and self._vectors.is_on_a_device and results:  # until then, they were only launched
            self._vectors.to_host([self._vectors.cut(results[0], 0, 1)])
        self.seconds += perf_counter() - self._began


class Balance:
    """The chief's record of how long each member takes for a part, against its own time."""

    def __init__(self) -> None:
        self._ratios: dict[int, deque[float]] = {}
        self._chosen: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._turns = 0

    def wants_times(self, tree: Tree, members: Sequence[int]) -> bool:
        """Not of every turn, since on a GPU that makes the host wait."""
        self._turns += 1
        return (tree.parts > len(members) + 1) and (
            not self._knows(members) or self._turns % _LATER_TURNS_TO_A_SAMPLE == 0
        )

    def shared_out(self, tree: Tree, members: Sequence[int]) -> Tree:
        return tree._replace(counts=self._chosen.get((tree.parts, *members), ()))

    def note(self, tree: Tree, own_seconds: float, seconds: Mapping[int, float]) -> None:
        """`seconds` are by member, in the order of their ranks."""
        members, workers = list(seconds), len(seconds) + 1
        if (
            tree.filled < tree.parts
            or tree.parts <= workers
            or max(own_seconds, *seconds.values()) < _SHORTEST_SECONDS
        ):
            return
        own, *others = (len(tree.parts_of(workers, rank)) for rank in range(workers))
        self._ratios = {each: self._ratios.get(each) or deque(maxlen=_SAMPLES) for each in members}
        for member, count in zip(members, others, strict=True):
            self._ratios[member].append(seconds[member] / count / (own_seconds / own))
        if not self._knows(members):
            return
        ratios = [1.0, *(statistics.median(self._ratios[each]) for each in members)]

        def longest(counts: tuple[int, ...]) -> float:
            shared = tree._replace(counts=counts)
            return max(len(shared.parts_of(workers, rank)) * ratio for rank, ratio in enumerate(ratios))

        best, counts = counts_for(tree.parts, ratios), tree.counts
        if longest(()) <= longest(best):  # even shares are whole subtrees, which move the fewest bytes
            counts = ()
        elif longest(counts) > _LEAST_GAIN * longest(best):
            counts = best
        self._chosen = {key: each for key, each in self._chosen.items() if list(key[1:]) == members}
        self._chosen[tree.parts, *members] = counts

    def _knows(self, members: Sequence[int]) -> bool:
        return all(len(self._ratios.get(each, ())) == _SAMPLES for each in members)
