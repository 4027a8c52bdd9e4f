"""The sum of one vector for each logical worker, with the same bits on any number of workers.

Floating-point addition depends on its order, so the order is fixed: a pairwise tree over the logical ranks.
Each worker sums the subtrees that it holds whole. Then each takes a slice of everyone's subtrees, finishes
the tree for that slice, and shares the result. The engine only moves bytes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]
Span = tuple[int, int]


class Engine(Protocol):
    rank: int
    size: int

    def all_to_all(self, rows: Vector) -> Vector:
        """Row r goes to rank r. Row r of the result came from rank r."""

    def all_gather(self, row: Vector) -> Vector:
        """Row r of the result came from rank r."""

    def broadcast(self, data: Vector) -> None:
        """Rank 0's `data` replaces everyone else's."""


def share_of(count: int, shares: int, index: int) -> Span:
    """Share number `index` of `count` things. The first shares take the remainder."""
    size, remainder = divmod(count, shares)
    start = index * size + min(index, remainder)
    return start, start + size + (index < remainder)


@functools.cache
def subtrees_of(parts: int, size: int, rank: int) -> list[Span]:
    """The largest subtrees that lie within a worker's parts."""
    first, end = share_of(parts, size, rank)

    def within(low: int, high: int) -> list[Span]:
        if high <= first or end <= low:
            return []
        if first <= low and high <= end:
            return [(low, high)]
        return within(low, _middle(low, high)) + within(_middle(low, high), high)

    return within(0, parts)


def sum_subtrees(parts: int, size: int, rank: int, vector_of: Callable[[int], Vector]) -> list[Vector]:
    """Computes one part at a time, so that at most log2(parts) + 1 vectors are alive for each subtree."""

    def leaf(span: Span) -> Vector | None:
        return vector_of(span[0]) if span[1] - span[0] == 1 else None

    return [_sum(span, leaf) for span in subtrees_of(parts, size, rank)]


def finish_sum(parts: int, subtrees: list[Vector], engine: Engine) -> Vector:
    """Every worker calls this with its own subtrees, and gets the whole sum."""
    size, length = engine.size, len(subtrees[0])
    spans = [subtrees_of(parts, size, rank) for rank in range(size)]
    width = -(-length // size)
    outgoing = np.zeros((size, max(map(len, spans)), width), subtrees[0].dtype)
    for slot, subtree in enumerate(subtrees):
        for rank in range(size):
            piece = subtree[rank * width : (rank + 1) * width]
            outgoing[rank, slot, : len(piece)] = piece
    incoming = engine.all_to_all(outgoing)
    slices: Mapping[Span, Vector] = {
        span: incoming[rank, slot] for rank in range(size) for slot, span in enumerate(spans[rank])
    }
    return engine.all_gather(_sum((0, parts), slices.get)).reshape(-1)[:length]


def _middle(low: int, high: int) -> int:
    return (low + high + 1) // 2


def _sum(span: Span, known: Callable[[Span], Vector | None]) -> Vector:
    """It adds into the vectors that it is given, where they are writable."""
    if (vector := known(span)) is not None:
        return vector
    left = _sum((span[0], _middle(*span)), known)
    right = _sum((_middle(*span), span[1]), known)
    with np.errstate(all="ignore"):  # infinities are how loss scaling learns that it has gone too far
        total: Vector = np.add(left, right, out=left if left.flags.writeable else None)
    return total
