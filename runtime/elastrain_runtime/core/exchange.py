"""From each worker's own parts to the total of all parts.

A worker adds the subtrees that it holds whole, and sends each on its way before it computes the next. Short
sums and rows go to the chief in one message, which for a small model is all that there is to send.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from elastrain_runtime.core.collectives.collective import Arrival, Collective, Turn
from elastrain_runtime.core.link import Header
from elastrain_runtime.core.mailbox import CHIEF, TurnFailed
from elastrain_runtime.core.replica import Result, Total
from elastrain_runtime.core.tree_sum import Span, Term, Tree, share_of
from elastrain_runtime.core.vectors import Spec, Vector, Vectors

LONG = 2**15
"""A sum of this many numbers goes through the collective."""


class Subtree(NamedTuple):
    sums: list[Vector]
    rows: list[list[Any]]
    """Of each of its parts."""


def compute_subtree(
    tree: Tree, span: Span, compute: Callable[[int], Result], vectors: Vectors, done: dict[Span, Subtree]
) -> Subtree:
    """One part at a time, so that at most log2(parts) + 2 gradients are alive.

    `done` has what this worker computed in a failed attempt at the same step, and gets the result.
    """
    rows: list[list[Any]] = []

    def known(below: Span) -> Term | None:
        if below in done:
            rows.extend(done[below].rows)
            return Term(done.pop(below).sums, False)
        if below[1] - below[0] > 1:
            return None
        result = compute(below[0])
        rows.append(result.rows)
        return Term(result.sums, vectors.may_overwrite_parts)

    done[span] = Subtree(tree.add(span, known, vectors).sums, rows)
    return done[span]


class _Exchange:
    """One worker's side of one turn. Raises TurnFailed.

    It is given each own subtree by `add_own`. Then a member calls `report` and the chief `hear`, and both
    call `total`.
    """

    def __init__(self, turn: Turn, collective: Collective, tree: Tree, specs: Sequence[Spec]) -> None:
        self._turn, self._collective, self._tree, self._specs = turn, collective, tree, specs
        self._vectors = turn.vectors
        self._own: dict[Span, list[Vector]] = {}
        self._rows: list[list[Any]] = []
        self._short = self._reported_places()
        self._reported: dict[Span, Term] = {}

    def add_own(self, span: Span, subtree: Subtree) -> None:
        self._own[span] = subtree.sums
        self._rows += subtree.rows
        self._send_early(span)

    def report(self, note: Header) -> None:
        short = [sums[place] for sums in self._own.values() for place in self._short]
        arrays = self._vectors.to_host(short + [each for part in self._rows for each in part])
        self._turn.mailbox.send(CHIEF, {"kind": "report", "turn": self._turn.number, **note}, arrays)

    def hear(self, deadline: float) -> dict[int, Header]:
        """Returns each member's note, by its id."""
        turn, specs, notes = self._turn, [self._specs[place] for place in self._short], {}
        for rank, member in enumerate(turn.worker_ids[1:], 1):
            notes[member], arrays = turn.mailbox.take(member, "report", turn.number, deadline)
            rest = iter(arrays)
            for span in self._tree.subtrees_of(turn.workers, rank):
                self._reported[span] = Term(
                    [self._vectors.from_host(next(rest), spec) for spec in specs], True
                )
            for _ in self._tree.parts_of(turn.workers, rank):
                self._rows.append([next(rest) for _ in self._rows[0]])
        return notes

    def _reported_places(self) -> list[int]:
        """Of the sums that go to the chief with the rows."""
        return []

    def _send_early(self, span: Span) -> None:
        raise NotImplementedError


class ToChief(_Exchange):
    """Up the tree: each subtree goes once, to the worker that has its left neighbour."""

    def __init__(self, turn: Turn, collective: Collective, tree: Tree, specs: Sequence[Spec]) -> None:
        super().__init__(turn, collective, tree, specs)
        handovers = tree.handovers(turn.workers) if specs else ()
        self._unsent = {span: to for span, to in handovers if tree.owner_of(span, turn.workers) == turn.rank}
        self._sent: list[Arrival] = []

    def total(self, deadline: float | None) -> Total:
        """A member's is empty."""

        def known(span: Span) -> Term | None:
            if span in self._own:
                return Term(self._own[span], False)
            if (owner := self._tree.owner_of(span, self._turn.workers)) == self._turn.rank:
                return None
            return Term(self._collective.start(self._turn, {}, {owner: self._specs})(deadline)[owner], True)

        for span in list(self._unsent):
            self._hand_over(span, self._tree.add(span, known, self._vectors).sums)
        for arrival in self._sent:
            arrival(deadline)
        if self._turn.rank or not self._specs:
            return Total([], self._rows)
        return Total(self._tree.add((0, self._tree.parts), known, self._vectors).sums, self._rows)

    def _send_early(self, span: Span) -> None:
        if span in self._unsent:
            self._hand_over(span, self._own[span])

    def _hand_over(self, span: Span, sums: list[Vector]) -> None:
        self._sent.append(self._collective.start(self._turn, {self._unsent.pop(span): sums}, {}))


class ToAll(_Exchange):
    """Each worker takes a slice of everyone's long sums, finishes the tree for that slice, and shares it."""

    def __init__(self, turn: Turn, collective: Collective, tree: Tree, specs: Sequence[Spec]) -> None:
        super().__init__(turn, collective, tree, specs)
        self._long = [place for place, (length, _) in enumerate(specs) if length >= LONG]
        self._spans = [tree.subtrees_of(turn.workers, rank) for rank in range(turn.workers)]
        self._rounds: list[Arrival] = []

    def total(self, deadline: float | None) -> Total:
        sums = dict(zip(self._long, self._long_totals(deadline), strict=True)) if self._long else {}
        short, rows = self._hear_short_totals() if self._turn.rank else self._tell_short_totals()
        sums |= zip(self._short, short, strict=True)
        return Total([sums[place] for place in range(len(sums))], rows)

    def _reported_places(self) -> list[int]:
        return [place for place, (length, _) in enumerate(self._specs) if length < LONG]

    def _send_early(self, span: Span | None) -> None:
        """In round n, everyone who has an nth subtree sends its slices."""
        turn, number = self._turn, len(self._rounds)
        if self._long:
            sends = {rank: self._slices(self._own[span], rank) for rank in turn.others} if span else {}
            senders = [rank for rank in turn.others if number < len(self._spans[rank])]
            self._rounds.append(
                self._collective.start(turn, sends, dict.fromkeys(senders, self._specs_of(turn.rank)))
            )

    def _long_totals(self, deadline: float | None) -> list[Vector]:
        turn = self._turn
        while len(self._rounds) < max(map(len, self._spans)):
            self._send_early(None)
        known = {span: Term(self._slices(sums, turn.rank), False) for span, sums in self._own.items()}
        for number, arrival in enumerate(self._rounds):
            known |= {self._spans[rank][number]: Term(sums, True) for rank, sums in arrival(deadline).items()}
        finished = self._tree.add((0, self._tree.parts), known.get, self._vectors).sums
        del known, self._rounds[:]
        expected = {rank: self._specs_of(rank) for rank in turn.others}
        try:
            pieces = self._collective.start(turn, dict.fromkeys(turn.others, finished), expected)(deadline)
        except TurnFailed as failure:  # whoever is late may only be waiting for another
            raise TurnFailed(str(failure)) from None
        pieces[turn.rank] = finished
        return [self._vectors.join(some) for some in zip(*(pieces[r] for r in sorted(pieces)), strict=True)]

    def _tell_short_totals(self) -> tuple[list[Vector], list[list[Any]]]:
        own = {span: Term([sums[place] for place in self._short], False) for span, sums in self._own.items()}
        short = self._tree.add((0, self._tree.parts), (own | self._reported).get, self._vectors).sums
        arrays = self._vectors.to_host(short + [each for part in self._rows for each in part])
        for member in self._turn.worker_ids[1:]:
            self._turn.mailbox.send(member, {"kind": "total", "turn": self._turn.number}, arrays)
        return short, self._rows

    def _hear_short_totals(self) -> tuple[list[Vector], list[list[Any]]]:
        _, arrays = self._turn.mailbox.take(CHIEF, "total", self._turn.number)
        short = list(map(self._vectors.from_host, arrays, (self._specs[place] for place in self._short)))
        rows, parts = arrays[len(short) :], self._tree.filled
        return short, [rows[slice(*share_of(len(rows), parts, part))] for part in range(parts)]

    def _slices(self, sums: Sequence[Vector], rank: int) -> list[Vector]:
        workers = self._turn.workers
        return [
            self._vectors.cut(sums[at], *share_of(self._specs[at][0], workers, rank)) for at in self._long
        ]

    def _specs_of(self, rank: int) -> list[Spec]:
        """Of that rank's slices."""
        specs = (self._specs[place] for place in self._long)
        return [(len(range(*share_of(length, self._turn.workers, rank))), dtype) for length, dtype in specs]
