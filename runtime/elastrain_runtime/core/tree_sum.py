"""The order in which the parts of a batch are added, so that the sum has the same bits on any workers.

Floating-point addition depends on its order, so the order is fixed: a pairwise tree over the parts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from elastrain_runtime.core.vectors import Vector, Vectors

Span = tuple[int, int]


class Term(NamedTuple):
    sums: list[Vector]
    may_overwrite: bool


class Tree(NamedTuple):
    parts: int
    filled: int
    """How many parts have rows. In a short batch, the last ones have none."""
    counts: tuple[int, ...] = ()
    """How many parts each rank takes. Empty: all take alike. It changes who adds, and never the order."""

    def parts_of(self, workers: int, rank: int) -> range:
        first, end = self._spans(workers)[rank]
        return range(first, min(end, self.filled))

    def subtrees_of(self, workers: int, rank: int) -> list[Span]:
        """The largest subtrees that lie within a worker's parts."""
        return _subtrees((0, self.parts), self._spans(workers)[rank], self.filled)

    def owner_of(self, span: Span, workers: int) -> int:
        """The rank that has its first part."""
        return next(rank for rank, (_, end) in enumerate(self._spans(workers)) if span[0] < end)

    def handovers(self, workers: int, span: Span | None = None) -> Iterator[tuple[Span, int]]:
        """From the left, each subtree whose parent has another owner, with that owner."""
        low, high = span = span or (0, self.parts)
        if high - low > 1:
            yield from self.handovers(workers, (low, _middle(span)))
            if (right := (_middle(span), high))[0] < self.filled:
                if self.owner_of(right, workers) != self.owner_of(span, workers):
                    yield right, self.owner_of(span, workers)
                yield from self.handovers(workers, right)

    def add(self, span: Span, known: Callable[[Span], Term | None], vectors: Vectors) -> Term:
        """The sum of a subtree, from those below it that `known` gives. It asks from left to right."""
        if (given := known(span)) is not None:
            return given
        left = self.add((span[0], _middle(span)), known, vectors)
        if _middle(span) >= self.filled:
            return left
        right = self.add((_middle(span), span[1]), known, vectors)
        one, other = (left, right) if left.may_overwrite else (right, left)  # a + b has the bits of b + a
        return Term(vectors.add(one.sums, other.sums, one.may_overwrite), True)

    def _spans(self, workers: int) -> list[Span]:
        return _spans_of(self.counts) if self.counts else _assignment(self.parts, workers)


def share_of(count: int, shares: int, index: int) -> Span:
    """Share number `index` of `count` things. The first shares take the remainder."""
    size, remainder = divmod(count, shares)
    start = index * size + min(index, remainder)
    return start, start + size + (index < remainder)


@functools.lru_cache(maxsize=256)
def _spans_of(counts: tuple[int, ...]) -> list[Span]:
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))


@functools.cache
def _assignment(parts: int, workers: int) -> list[Span]:
    """One whole subtree each, which moves the fewest bytes, unless that would make the step longer."""
    spans = [(0, parts)]
    while len(spans) < min(workers, parts):
        low, high = widest = max(reversed(spans), key=lambda span: span[1] - span[0])
        spans = sorted({*spans, (low, _middle(widest)), (_middle(widest), high)} - {widest})
    if max(high - low for low, high in spans) > math.ceil(parts / workers):
        return [share_of(parts, workers, rank) for rank in range(workers)]
    return spans + [(parts, parts)] * (workers - len(spans))


@functools.cache
def _subtrees(span: Span, own: Span, filled: int) -> list[Span]:
    low, high = span
    if high <= own[0] or min(own[1], filled) <= low or own[0] == own[1]:
        return []
    if own[0] <= low and high <= own[1]:
        return [span]
    return _subtrees((low, _middle(span)), own, filled) + _subtrees((_middle(span), high), own, filled)


def _middle(span: Span) -> int:
    return (span[0] + span[1] + 1) // 2
