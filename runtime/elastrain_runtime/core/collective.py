"""From each worker's own parts to the total of all parts, on every worker.

A worker adds the subtrees that it holds whole. Each then takes a slice of everyone's long sums, finishes the
tree for that slice, and shares it. The chief alone finishes the short sums and joins the rows, which for a
small model takes one message each way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from elastrain_runtime.core.link import Array, Header, aligned_empty
from elastrain_runtime.core.mailbox import Mailbox
from elastrain_runtime.core.replica import Result
from elastrain_runtime.core.tree_sum import Span, Tree, share_of

LONG = 2**15
"""A sum of this many numbers is shared out."""


@dataclass(frozen=True)
class Partial:
    subtrees: list[list[Array]]
    """The sums of each subtree that the worker holds whole."""
    rows: list[list[Array]]
    """Of each of its parts."""


def compute_parts(tree: Tree, workers: int, rank: int, compute: Callable[[int], Result]) -> Partial:
    """One part at a time, so that at most log2(parts) + 2 gradients are alive for each subtree."""
    rows = []

    def leaf(span: Span) -> list[Array] | None:
        if span[1] - span[0] > 1:
            return None
        result = compute(span[0])
        rows.append(result.rows)
        return result.sums

    return Partial([tree.add(span, leaf) for span in tree.subtrees_of(workers, rank)], rows)


def total_alone(own: Partial) -> Result:
    return Result(own.subtrees[0], _joined(own.rows))


@dataclass(frozen=True)
class Exchange:
    """One worker's side of one turn. Raises TurnFailed."""

    mailbox: Mailbox
    worker_ids: Sequence[int]
    """By rank."""
    rank: int
    turn: int
    tree: Tree
    lengths: Sequence[int]
    """Of the sums."""

    def offer(self, own: Partial, note: Header) -> None:
        """The chief is served first, so that it can tell a worker that is stuck from one that waits."""
        for rank in self._others():
            rows = [array for part in own.rows for array in part] if rank == 0 else []
            header = {"kind": "offer", "turn": self.turn, **note}
            slices = [array for sums in own.subtrees for array in self._slices(sums, rank)]
            self.mailbox.send(self.worker_ids[rank], header, slices + rows)

    def finish(self, own: Partial, deadline: float | None) -> tuple[Result, dict[int, Header]]:
        """This worker's share of the total, and the note that came with each other worker's offer."""
        workers, count = len(self.worker_ids), len(self._owned_by(self.rank))
        known: dict[Span, list[Array]] = {}
        rows, notes = list(own.rows), {}
        for rank in range(workers):
            spans = self.tree.subtrees_of(workers, rank)
            if rank == self.rank:
                known |= {s: self._slices(sums, rank) for s, sums in zip(spans, own.subtrees, strict=True)}
            elif self._talks_to(rank):
                sender = self.worker_ids[rank]
                notes[sender], arrays = self.mailbox.take(sender, "offer", self.turn, deadline)
                known |= {span: arrays[at * count : (at + 1) * count] for at, span in enumerate(spans)}
                if rest := arrays[len(spans) * count :]:
                    rows += [rest[at : at + len(rows[0])] for at in range(0, len(rest), len(rows[0]))]
        sums = self.tree.add((0, self.tree.parts), known.get) if count else []
        return Result(sums, _joined(rows) if self.rank == 0 else []), notes

    def share(self, finished: Result, deadline: float | None) -> Result:
        """The whole total."""
        pieces = {self.rank: finished.sums + finished.rows}
        for rank in self._others():
            if self._is_shared_out or self.rank == 0:
                header = {"kind": "total", "turn": self.turn}
                self.mailbox.send(self.worker_ids[rank], header, pieces[self.rank])
        for rank in self._others():
            if self._is_shared_out or rank == 0:
                pieces[rank] = self.mailbox.take(self.worker_ids[rank], "total", self.turn, deadline)[1]
        sums = pieces[0][: len(self.lengths)]
        for at, index in enumerate(self._owned_by(1)):
            slices = [sums[index], *(pieces[rank][at] for rank in range(1, len(self.worker_ids)))]
            sums[index] = np.concatenate(slices, out=aligned_empty(self.lengths[index], slices[0].dtype))
        return Result(sums, pieces[0][len(self.lengths) :])

    @property
    def _is_shared_out(self) -> bool:
        return max(self.lengths, default=0) >= LONG

    def _talks_to(self, rank: int) -> bool:
        return rank != self.rank and (self._is_shared_out or 0 in (rank, self.rank))

    def _others(self) -> list[int]:
        return list(filter(self._talks_to, range(len(self.worker_ids))))

    def _owned_by(self, rank: int) -> list[int]:
        return [index for index, length in enumerate(self.lengths) if rank == 0 or length >= LONG]

    def _slices(self, sums: Sequence[Array], rank: int) -> list[Array]:
        workers = len(self.worker_ids)
        return [
            whole[slice(*share_of(len(whole), workers, rank))] if len(whole) >= LONG else whole
            for whole in (sums[index] for index in self._owned_by(rank))
        ]


def _joined(rows: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.concatenate(each) for each in zip(*rows, strict=True)]
