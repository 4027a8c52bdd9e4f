"""The sum of the gradients of all logical workers, with the same bits on any number of workers.

Floating-point addition depends on its order, so the order is fixed: a pairwise tree over the logical ranks.
Each worker sums the subtrees that it holds whole. Then each takes a slice of everyone's subtrees, finishes
the tree for that slice, and shares the result. NumPy does every addition, since TensorFlow would round the
smallest numbers otherwise.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from elastrain.training import sparse_gradients
from elastrain.training.engine import ALIGNMENT_BYTES, Engine, Vector, aligned_empty
from elastrain.training.sparse_gradients import Slices

Span = tuple[int, int]
_Node = TypeVar("_Node")


@dataclass(frozen=True)
class Sum:
    """Of one part, or of several that follow each other."""

    pieces: list[Vector]
    """The dense gradients: flat, and of one type. A part's lie wherever its graph left them."""
    slices: list[list[Slices]]
    """The sparse ones, by part and then by table. They are collected, not added."""
    block: Vector | None = None
    """Memory of our own that holds all pieces. The first addition writes there, so none is copied in."""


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


def sum_subtrees(parts: int, size: int, rank: int, sum_of: Callable[[int], Sum]) -> list[Sum]:
    """Computes one part at a time, so that at most log2(parts) + 2 sums are alive for each subtree."""

    def leaf(span: Span) -> Sum | None:
        return sum_of(span[0]) if span[1] - span[0] == 1 else None

    def add(left: Sum, right: Sum) -> Sum:
        block = _new_block(left, size) if left.block is None else left.block
        pieces = _pieces_in(block, like=left)
        for one, other, total in zip(left.pieces, right.pieces, pieces, strict=True):
            _add(one, other, total)
        return Sum(pieces, left.slices + right.slices, block)

    return [_fold(span, leaf, add) for span in subtrees_of(parts, size, rank)]


def finish_sum(parts: int, subtrees: list[Sum], engine: Engine) -> Sum:
    """Every worker calls this with its own subtrees, and gets the whole sum."""
    size = engine.size
    spans = [subtrees_of(parts, size, rank) for rank in range(size)]
    blocks = [_block_of(subtree, size) for subtree in subtrees]
    own_share: dict[Span, Vector] = {}
    for turn in range(max(map(len, spans))):  # a worker with fewer subtrees sends its last again, for nothing
        rows = engine.all_to_all(blocks[min(turn, len(blocks) - 1)].reshape(size, -1))
        own_share |= {held[turn]: row for held, row in zip(spans, rows, strict=True) if turn < len(held)}
    block = engine.all_gather(_fold((0, parts), own_share.get, lambda a, b: _add(a, b, a))).reshape(-1)
    counts = [stop - start for start, stop in (share_of(parts, size, rank) for rank in range(size))]
    slices = sparse_gradients.gather([part for each in subtrees for part in each.slices], counts, engine)
    return Sum(_pieces_in(block, like=subtrees[0]), slices, block)


def _middle(low: int, high: int) -> int:
    return (low + high + 1) // 2


def _fold(span: Span, known: Callable[[Span], _Node | None], add: Callable[[_Node, _Node], _Node]) -> _Node:
    if (node := known(span)) is not None:
        return node
    return add(_fold((span[0], _middle(*span)), known, add), _fold((_middle(*span), span[1]), known, add))


def _add(one: Vector, other: Vector, total: Vector) -> Vector:
    with np.errstate(all="ignore"):  # infinities are how loss scaling learns that it has gone too far
        np.add(one, other, out=total)
    return total


def _offsets(like: Sum) -> list[int]:
    """Where each piece begins in a block, and where one more would."""
    unit = ALIGNMENT_BYTES // like.pieces[0].itemsize
    return [0, *itertools.accumulate(len(piece) + -len(piece) % unit for piece in like.pieces)]


def _pieces_in(block: Vector, like: Sum) -> list[Vector]:
    return [block[at : at + len(piece)] for at, piece in zip(_offsets(like), like.pieces, strict=False)]


def _new_block(like: Sum, size: int) -> Vector:
    """It can be cut into `size` equal rows. Only the gaps between its pieces are filled."""
    *starts, end = _offsets(like)
    block = aligned_empty((end + -end % size,), like.pieces[0].dtype)
    for start, piece, following in zip(starts, like.pieces, [*starts[1:], len(block)], strict=True):
        block[start + len(piece) : following] = 0
    return block


def _block_of(subtree: Sum, size: int) -> Vector:
    if subtree.block is not None:
        return subtree.block
    block = _new_block(subtree, size)
    for place, piece in zip(_pieces_in(block, like=subtree), subtree.pieces, strict=True):
        place[:] = piece
    return block
