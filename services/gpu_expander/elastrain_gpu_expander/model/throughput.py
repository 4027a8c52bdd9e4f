"""How long a job's step takes in each shape: as measured, or else as a prior scaled to what was measured."""

import heapq
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

# The prior, in steps of one worker. It is hopeful on purpose: a size that is never tried is never measured.
_SYNC_PER_DOUBLING = 0.006
_SYNC_PER_DOUBLING_OF_NODES = 0.004
_FIRST_NETWORK_HOP = 1.18
_MOST_DOUBLINGS = 6  # so that by the prior, more workers are always faster
# Rough training speeds against a T4's. Other cards count as 1 until a job has run on them.
_RATINGS = {"k80": 0.4, "p100": 1.2, "l4": 1.7, "v100": 2, "a10": 2.2, "a100": 4.5, "h100": 9, "h200": 10}
_MODEL = re.compile(r"\b[a-z]\d+")  # without the letter of a variant: an A10G is an A10
_MOST_SIZES_TO_TRY = 64


class Shape(NamedTuple):
    device_type: str
    """Several are joined by `mix`."""
    workers: int
    nodes: int


def mix(device_types: Iterable[str]) -> str:
    return _mix(*device_types)


@lru_cache(maxsize=1024)
def _mix(*device_types: str) -> str:
    return "+".join(sorted(set(device_types)))


class Speeds:
    """Never changes. It remembers its answers, since a decision asks for the same ones many times."""

    def __init__(self, measured: Mapping[Shape, float] | None = None, sizes: Collection[int] = ()) -> None:
        """`sizes`, if given, are the only ones at which the job can run."""
        self.measured = measured or {}
        self.sizes = frozenset(sizes)
        self._estimates: dict[tuple[Shape, int], float] = {}
        self._ladders: dict[tuple[object, ...], list[tuple[int, float]]] = {}

    def step_seconds(self, shape: Shape, parts: int) -> float:
        """With nothing measured, only ratios mean anything. `parts` is 0 where a batch splits evenly."""
        if seconds := self.measured.get(shape) or self._estimates.get((shape, parts)):
            return seconds
        seconds = self._estimates[shape, parts] = _prior(shape, parts) * self._correction(shape, parts)
        return seconds

    def shared_step_seconds(self, types: Sequence[str], nodes: int, parts: int) -> float:
        """Of a live job, whose workers on these types take parts in proportion to their speeds."""
        shape = Shape(mix(types), len(types), nodes)
        if shape in self.measured or len(set(types)) == 1:
            return self.step_seconds(shape, parts)
        alone = {name: self.step_seconds(Shape(name, 1, 1), parts) for name in set(types)}
        slowest = max(sorted(alone), key=alone.__getitem__)
        gain = _longest_share([alone[each] for each in types], parts) / _longest_share(
            [alone[slowest]] * len(types), parts
        )
        return gain * self.step_seconds(Shape(slowest, len(types), nodes), parts)

    def ladder(
        self, device_type: str, low: int, high: int, parts: int, per_node: int
    ) -> list[tuple[int, float]]:
        """The sizes worth having, each faster than the last, with their step times on the fewest nodes."""
        key = device_type, low, high, parts, per_node
        if not self.measured:  # all such jobs are alike
            return _ladder_by_the_prior(*key, self.sizes)
        if (rungs := self._ladders.get(key)) is None:
            rungs = self._ladders[key] = []
            measured, fastest = self.measured, math.inf
            common = self._correction(next(iter(measured)), parts) if len(measured) == 1 else 0.0
            for shape, prior, is_tried in _rungs(*key, self.sizes):
                if is_tried or shape in measured:
                    seconds = measured.get(shape) or prior * (common or self._correction(shape, parts))
                    if seconds < fastest:
                        rungs.append((shape.workers, fastest := seconds))
        return rungs

    def _correction(self, shape: Shape, parts: int) -> float:
        """How far off the prior was at the nearest shape that was measured."""
        if not self.measured:
            return 1.0
        if len(self.measured) == 1:
            (nearest,) = self.measured
        else:
            nearest = min(self.measured, key=lambda known: _distance(known, shape))
        return self.measured[nearest] / _prior(nearest, parts)


def _longest_share(seconds: Sequence[float], parts: int) -> float:
    """The time of the worker that ends last, where each takes at least one part and would need `seconds`."""
    if not parts:
        return 1 / sum(1 / each for each in seconds)
    ends = [(2 * each, each) for each in seconds]
    heapq.heapify(ends)
    longest = max(seconds)
    for _ in range(parts - len(seconds)):
        end, each = ends[0]
        longest = max(longest, end)
        heapq.heapreplace(ends, (end + each, each))
    return longest / parts


@lru_cache(maxsize=1024)
def _ladder_by_the_prior(
    device_type: str, low: int, high: int, parts: int, per_node: int, allowed: frozenset[int]
) -> list[tuple[int, float]]:
    rungs: list[tuple[int, float]] = []
    for shape, prior, is_tried in _rungs(device_type, low, high, parts, per_node, allowed):
        if is_tried and (not rungs or prior < rungs[-1][1]):
            rungs.append((shape.workers, prior))
    return rungs


@lru_cache(maxsize=1024)
def _rungs(
    device_type: str, low: int, high: int, parts: int, per_node: int, allowed: frozenset[int]
) -> list[tuple[Shape, float, bool]]:
    """The useful sizes, each on the fewest nodes, with its prior and whether it is worth a try."""

    def is_useful(size: int) -> bool:
        if allowed:
            return size in allowed
        # A live step is as slow as the worker with the most parts.
        return not parts or math.ceil(parts / size) < math.ceil(parts / (size - 1))

    sizes, rungs = [n for n in range(low, high + 1) if n == low or is_useful(n)], []
    for size in sizes:
        shape = Shape(device_type, size, math.ceil(size / per_node))
        # Each try costs a resize, so of many unknown sizes only the round ones are tried.
        is_round = size in (low, sizes[-1]) or size <= per_node or size % per_node == 0
        rungs.append((shape, _prior(shape, parts), is_round or len(sizes) <= _MOST_SIZES_TO_TRY))
    return rungs


@lru_cache(maxsize=16384)
def _prior(shape: Shape, parts: int) -> float:
    compute = math.ceil(parts / shape.workers) / parts if parts else 1 / shape.workers
    doublings = min(math.log2(shape.workers), _MOST_DOUBLINGS)
    node_doublings = math.log2(shape.nodes / shape.workers) + doublings
    sync = _SYNC_PER_DOUBLING * doublings + _SYNC_PER_DOUBLING_OF_NODES * max(node_doublings, 0)
    return (compute + sync) * (_FIRST_NETWORK_HOP if shape.nodes > 1 else 1) / _rating(shape.device_type)


@lru_cache(maxsize=256)
def _rating(device_type: str) -> float:
    """A mix is as slow as its slowest, unless its job shares parts by speed."""
    return min(
        next((_RATINGS[word] for word in _MODEL.findall(name) if word in _RATINGS), 1.0)
        for name in device_type.lower().split("+")
    )


def _distance(known: Shape, shape: Shape) -> tuple[bool, bool, float]:
    apart = abs(math.log(known.workers / shape.workers)) + abs(math.log(known.nodes / shape.nodes)) / 2
    return known.device_type != shape.device_type, (known.nodes > 1) != (shape.nodes > 1), apart
