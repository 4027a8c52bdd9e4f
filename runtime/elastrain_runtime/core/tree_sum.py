"""The order in which the parts of a batch are added, so that the sum has the same bits on any workers.

Floating-point addition depends on its order, so the order is fixed: a pairwise tree over the parts. NumPy
does every addition, since a compiler would reorder them and TensorFlow rounds the smallest numbers otherwise.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from elastrain_runtime.core.link import Array, aligned_empty

Span = tuple[int, int]


class Tree(NamedTuple):
    parts: int
    filled: int
    """How many parts have rows. In a short batch, the last ones have none."""

    def parts_of(self, workers: int, rank: int) -> range:
        first, end = share_of(self.parts, workers, rank)
        return range(first, min(end, self.filled))

    def subtrees_of(self, workers: int, rank: int) -> list[Span]:
        """The largest subtrees that lie within a worker's parts."""
        return _subtrees((0, self.parts), share_of(self.parts, workers, rank), self.filled)

    def add(self, span: Span, known: Callable[[Span], list[Array] | None]) -> list[Array]:
        """The sum of a subtree, from those below it that `known` gives. It asks from left to right."""
        return self._add(span, known)[0]

    def _add(self, span: Span, known: Callable[[Span], list[Array] | None]) -> tuple[list[Array], bool]:
        """Also whether the memory is ours, so that the next addition can write there."""
        if (given := known(span)) is not None:
            return given, False
        left, is_ours = self._add((span[0], _middle(span)), known)
        if _middle(span) >= self.filled:
            return left, is_ours
        right, _ = self._add((_middle(span), span[1]), known)
        totals = left if is_ours else [aligned_empty(each.shape, each.dtype) for each in left]
        with np.errstate(all="ignore"):  # infinities are how loss scaling learns that it has gone too far
            for one, other, total in zip(left, right, totals, strict=True):
                np.add(one, other, out=total)
        return totals, True


def share_of(count: int, shares: int, index: int) -> Span:
    """Share number `index` of `count` things. The first shares take the remainder."""
    size, remainder = divmod(count, shares)
    start = index * size + min(index, remainder)
    return start, start + size + (index < remainder)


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
