"""The chief's side of training together: who takes part, and each step as a transaction.

The chief sends each member its rows, all exchange their sums, and all commit the same total. If anyone fails,
the chief gives the turn up, drops whoever is to blame, sends the others its own state, and tries again.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from elastrain_runtime.core.balance import Balance, Stopwatch
from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer
from elastrain_runtime.core.collectives.collective import Turn
from elastrain_runtime.core.collectives.group import GroupCollective
from elastrain_runtime.core.errors import Drift
from elastrain_runtime.core.exchange import Subtree, ToAll, ToChief, compute_subtree
from elastrain_runtime.core.link import Array, Header, Link
from elastrain_runtime.core.mailbox import CHIEF, Mailbox, TurnFailed
from elastrain_runtime.core.replica import (
    Recipe,
    Replica,
    Result,
    Total,
    Work,
    checksum_of_result,
    checksum_of_state,
)
from elastrain_runtime.core.tree_sum import Span, Tree

T = TypeVar("T")

_SLOWER_AT_MOST = 10
"""A member may take this many times as long as the chief did, before its silence begins to count."""
_NEWCOMER_WAIT_SECONDS = 2.0
"""For the others that were added with it, so that they all cost one pause."""
_STATE_MESSAGE_BYTES = 2**24


class Resize(NamedTuple):
    from_workers: int
    to_workers: int
    step: int
    pause_seconds: float


@dataclass
class _Worker:
    address: str
    is_unlike: bool = False
    """In an exact job, its device is of another type than the chief's, so less can be taken on trust."""
    program: int = 0
    """The latest that it has loaded."""
    ready_at: float = 0.0
    audited: set[str] = field(default_factory=set)
    """The kernels for which it has shown the chief's bits."""
    audited_shapes: set[object] = field(default_factory=set)
    """If it is unlike: the shapes of parts for which it has, since kernels are chosen by them."""
    has_shown_a_commit: bool = False
    is_leaving: bool = False


class Coordinator:
    """It lives as long as the chief, so members stay from one program to the next."""

    def __init__(
        self,
        silence_seconds: float,
        exact: bool,
        on_change: Callable[[], None],
        collectives: Collectives | None = None,
    ) -> None:
        self.collective = GroupCollective(collectives or Collectives(NcclOffer()))
        self._silence, self._exact, self._on_change = silence_seconds, exact, on_change
        self._mailbox = Mailbox(self._note)
        self._changed = threading.Condition()
        self._workers: dict[int, _Worker] = {}
        self._replica: Replica
        self._program = 0
        self._recipes: dict[str, Recipe] = {}
        self._max_workers = 1
        self._turn = 0
        self._balance = Balance()
        self._in_step: set[int] = set()
        """The members whose state is the chief's."""
        self._must_regroup = False
        self._stop_waiting_at = 0.0
        self._committed_at = 0.0
        self._step_seconds: deque[float] = deque([0.0], maxlen=15)
        self.members: list[int] = []
        """By rank, from 1."""
        self.silent_ids: list[int] = []
        self.resizes: list[Resize] = []
        self.is_committing = False
        """After an error: whether the state may have been changed in part."""
        self.step_number = 0
        self.wanted_workers = 1

    @property
    def ready_ids(self) -> list[int]:
        with self._changed:
            return [
                worker_id
                for worker_id, worker in self._workers.items()
                if worker.program == self._program and self._recipes and not worker.is_leaving
            ]

    def admit(self, worker_id: int, address: str, link: Link, is_of_another_type: bool = False) -> None:
        """From any thread. The newcomer loads the program while the others train."""
        with self._changed:
            self._must_regroup |= worker_id in self.members
            self._in_step.discard(worker_id)
            self._workers[worker_id] = _Worker(address, is_of_another_type and self._exact)
            self._mailbox.attach(worker_id, link)
            program, recipes = self._program, dict(self._recipes)
        self._teach(worker_id, program, recipes)

    def begin(self, replica: Replica, recipe: Recipe | None, parts: int) -> None:
        """A new program. Without a recipe, the chief runs it alone."""
        with self._changed:
            self._replica, self._max_workers = replica, parts if recipe else 1
            self._program += 1
            self.is_committing = False
            self._recipes = {"load": recipe} if recipe else {}
            self._in_step, self._must_regroup = set(), bool(self.members)
            self._committed_at = time.monotonic()
            self._stop_waiting_at = self._committed_at + self._silence
            for worker_id, worker in self._workers.items():
                worker.audited, worker.audited_shapes, worker.has_shown_a_commit = set(), set(), False
                lesson = worker_id, self._program, dict(self._recipes)
                threading.Thread(target=self._teach, args=lesson, daemon=True).start()

    def end(self) -> None:
        """Members stay, but a newcomer has nothing to load."""
        with self._changed:
            self._recipes, self._in_step = {}, set()
            vars(self).pop("_replica", None)

    def teach_measuring(self, recipe: Recipe) -> None:
        with self._changed:
            self._recipes["learn to measure"] = recipe
            worker_ids = list(self._workers)
        for worker_id in worker_ids:
            self._teach(worker_id, self._program, {"learn to measure": recipe})

    def step(self, work: Work, edited: Sequence[int] = ()) -> Any:
        """`edited` are the variables that something else has written since the last call."""
        done: dict[Span, Subtree] = {}  # so that after a failure only the lost parts are computed again
        total = self._together(lambda: self._total(work, done), edited)
        done.clear()
        self.collective.note_success()
        self.is_committing = True
        outcome = self._replica.commit(total, work.commit_inputs)
        self.is_committing = False
        if work.all_commit:
            self._audit_commits()
        gap, self._committed_at = time.monotonic() - self._committed_at, time.monotonic()
        before = self.resizes[-1].to_workers if self.resizes else 1
        if before == len(self.members) + 1:
            self._step_seconds.append(gap)
        else:
            pause = max(gap - statistics.median(self._step_seconds), 0.0)
            self.resizes.append(Resize(before, len(self.members) + 1, self.step_number, pause))
            self._on_change()
        return outcome

    def release(self) -> None:
        """Notes the members that have left, where no step would."""
        self._drop_the_gone()
        if self.resizes and self.resizes[-1].to_workers > len(self.members) + 1:
            self.resizes.append(
                Resize(self.resizes[-1].to_workers, len(self.members) + 1, self.step_number, 0.0)
            )

    def measure(self, batches: Iterator[list[Array]], edited: Sequence[int] = ()) -> Iterator[list[Array]]:
        """Whole batches go to the workers in turn, and their results come back in order."""
        while some := list(itertools.islice(batches, len(self.members) + 1)):
            yield from self._together(lambda: self._measured(some), edited)
            edited = ()

    def compare_replicas(self, edited: Sequence[int] = ()) -> None:
        """Raises Drift. A job that is not exact may drift, and its members are set right instead."""
        if not self._in_step:
            return
        if differing := self._together(self._differing_members, edited):
            if self._exact:
                raise Drift(f"the weights of worker {differing[0]} differ from the chief's")
            self._in_step -= set(differing)
            self._must_regroup = True

    # Turns

    def _together(self, attempt: Callable[[], T], edited: Sequence[int]) -> T:
        failures = 0
        while True:
            try:
                if edited:
                    self._send_state(sorted(self._in_step), edited)
                    edited = ()
                if self._must_regroup or self._has_newcomers():
                    self._regroup()
                self._turn += 1
                return attempt()
            except TurnFailed as failure:
                failures += 1
                self._give_up(failure, must_drop_someone=failures > 1)
            except BaseException:
                self._give_up(TurnFailed("the chief's own part failed"), must_drop_someone=False)
                raise

    def _total(self, work: Work, done: dict[Span, Subtree]) -> Total:
        tree, vectors, expected = self._balance.shared_out(work.tree, self.members), self._replica.vectors, ""
        unaudited = [m for m in self.members if self._exact and work.kernels not in self._workers[m].audited]
        if unaudited:
            done.clear()

        def compute(part: int) -> Result:
            nonlocal expected
            result = self._replica.compute(work.part_inputs[part])
            if unaudited and part == 0:
                expected = checksum_of_result(result, vectors)
            return result

        if not self.members:
            return Total(*compute_subtree(tree, (0, tree.parts), compute, vectors, done))
        turn, is_nccl = self._own_turn(), self.collective.is_nccl
        collective = self.collective.own.chosen(is_nccl)
        can_be_timed = not (done or unaudited) and (bool(work.sums) or not vectors.is_on_a_device)
        is_timed = can_be_timed and self._balance.wants_times(tree, self.members)
        doubted = self._hand_out(work, tree, unaudited, is_nccl, is_timed)
        if work.updates:
            updates = [vector for vector, _ in work.updates.values()]
            collective.start(turn, dict.fromkeys(turn.others, updates), {})(time.monotonic() + self._silence)
        exchange, began = (
            (ToAll if work.all_commit else ToChief)(turn, collective, tree, work.sums),
            time.monotonic(),
        )
        stopwatch = Stopwatch(vectors, is_timed)
        for span in tree.subtrees_of(turn.workers, 0):
            stopwatch.start()
            subtree = compute_subtree(tree, span, compute, vectors, done)
            stopwatch.stop(subtree.sums)
            exchange.add_own(span, subtree)
        own = {
            member: [checksum_of_result(compute(part), vectors) for part in sorted(parts.values())]
            for member, parts in doubted.items()
        }
        notes = exchange.hear(self._deadline(began))
        for member in {*unaudited, *doubted}:
            note = notes[member]
            if note.get("audit", expected) != expected or note["doubted"] != own.get(member, []):
                self._decline(member)
                raise TurnFailed("its bits differ")
            self._workers[member].audited.add(work.kernels)
            self._workers[member].audited_shapes.update(doubted.get(member, ()))
        if is_timed and not doubted:
            self._balance.note(
                tree, stopwatch.seconds, {each: notes[each]["seconds"] for each in self.members}
            )
        return exchange.total(time.monotonic() + self._silence)

    def _audit_commits(self) -> None:
        """An unlike worker's optimizer must give the chief's bits too, before it computes any further."""
        workers = {each: self._workers[each] for each in self.members}
        if new := [
            each for each, worker in workers.items() if worker.is_unlike and not worker.has_shown_a_commit
        ]:
            self._turn += 1
            try:
                differing = self._differing_members()
                for member in new:
                    workers[member].has_shown_a_commit = True
                    if member in differing:
                        self._decline(member)
            except TurnFailed as failure:  # all are sent the chief's state, and the next commit is audited
                self._give_up(failure, must_drop_someone=False)

    def _decline(self, member: int) -> None:
        self._workers[member].is_leaving = self._must_regroup = True
        with contextlib.suppress(TurnFailed):
            self._send(member, "decline", {"why": "an added worker computes other bits than the chief"})

    def _hand_out(
        self, work: Work, tree: Tree, unaudited: Sequence[int], is_nccl: bool, is_timed: bool
    ) -> dict[int, dict[object, int]]:
        """Returns, for unlike members, one of their parts of each new shape. The chief computes those too."""
        doubted: dict[int, dict[object, int]] = {}
        header = {
            "tree": tree,
            "is_timed": is_timed,
            "sums": work.sums,
            "commit_inputs": len(work.commit_inputs),
            "all_commit": work.all_commit,
            "updates": [[index, spec] for index, (_, spec) in work.updates.items()],
            "is_nccl": is_nccl,
        }
        for rank, member in enumerate(self.members, 1):
            # A newcomer computes the chief's first part too, to show that it gets the same bits.
            parts = [0] * (member in unaudited) + list(tree.parts_of(len(self.members) + 1, rank))
            inputs = self._replica.vectors.to_host(
                [each for part in parts for each in work.part_inputs[part]]
            )
            worker, size = self._workers[member], len(inputs) // max(len(parts), 1)
            for at, part in enumerate(parts if worker.is_unlike else ()):
                shapes = work.kernels, *(each.shape for each in inputs[at * size : (at + 1) * size])
                if part and shapes not in worker.audited_shapes:
                    doubted.setdefault(member, {})[shapes] = part
            own = {"parts": parts, "doubted": list(doubted.get(member, {}).values())}
            self._send(member, "step", header | own, [*work.commit_inputs, *inputs])
        return doubted

    def _measured(self, batches: list[list[Array]]) -> list[list[Array]]:
        trusted = [each for each in self.members if self._workers[each].audited or not self._exact]
        helpers = [each for each in trusted if not self._workers[each].is_unlike][: len(batches) - 1]
        own = len(batches) - len(helpers)
        for member, batch in zip(helpers, batches[own:], strict=True):
            self._send(member, "measure", {}, batch)
        began = time.monotonic()
        measured = [self._replica.measure(batch) for batch in batches[:own]]
        deadline = self._deadline(began)
        return measured + [self._mailbox.take(each, "measured", self._turn, deadline)[1] for each in helpers]

    def _differing_members(self) -> list[int]:
        for member in self.members:
            self._send(member, "checksum", {})
        began = time.monotonic()
        own, deadline = checksum_of_state(self._replica), self._deadline(began)
        answers = {each: self._mailbox.take(each, "checksum", self._turn, deadline) for each in self.members}
        return [member for member, (answer, _) in answers.items() if answer["checksum"] != own]

    def _deadline(self, began: float) -> float:
        return time.monotonic() + _SLOWER_AT_MOST * (time.monotonic() - began) + self._silence

    def _give_up(self, failure: TurnFailed, must_drop_someone: bool) -> None:
        culprit = failure.culprit
        if culprit is None and must_drop_someone and set(self.members) <= set(self.ready_ids):
            culprit = self.members[-1] if self.members else None  # two of them cannot reach each other
        if culprit is not None:
            self._drop(culprit, is_silent=self._mailbox.has(culprit))
        self.collective.note_failure(str(failure))
        for member in self.members:
            with contextlib.suppress(TurnFailed):
                self._send(member, "give up", {"why": str(failure)})
        self._in_step, self._must_regroup = set(), True

    # Membership

    def _has_newcomers(self) -> bool:
        if len(self._workers) <= len(self.members) or len(self.members) + 1 >= self._max_workers:
            return False
        ready = self.ready_ids
        arrivals = [self._workers[each].ready_at for each in ready if each not in self.members]
        if not arrivals:
            return False
        all_are_here = 1 + len(ready) >= self.wanted_workers
        return all_are_here or time.monotonic() - min(arrivals) > _NEWCOMER_WAIT_SECONDS

    def _regroup(self) -> None:
        with self._changed:
            if self._recipes:  # members of the last program are worth a short wait
                self._changed.wait_for(self._members_have_loaded, self._stop_waiting_at - time.monotonic())
            self._must_regroup = False
        self._drop_the_gone()
        ready = self.ready_ids
        self.members = sorted(ready, key=lambda each: each not in self.members)[: self._max_workers - 1]
        self._in_step &= set(self.members)
        self._turn += 1
        peers = [[each, self._workers[each].address] for each in self.members]
        for member in self.members:
            self._send(member, "regroup", {"peers": peers})
        deadline = time.monotonic() + self._silence
        try:
            heard = {
                each: self._mailbox.take(each, "heard", self._turn, deadline)[0] for each in self.members
            }
            if missed := {member for member, answer in heard.items() if answer["missed_a_turn"]}:
                self._in_step -= missed
                self.collective.dissolve()
            for member in self.members:
                self._mailbox.take(member, "connected", self._turn, deadline + self._silence)
            self._send_state(set(self.members) - self._in_step, range(self._replica.variable_count))
            self._in_step = set(self.members)
            self.collective.form(self._own_turn(), [NcclOffer(**answer["nccl"]) for answer in heard.values()])
        finally:
            self._on_change()

    def _members_have_loaded(self) -> bool:
        workers = [self._workers[each] for each in self.members if self._mailbox.has(each)]
        return all(worker.program == self._program or worker.is_leaving for worker in workers)

    def _drop_the_gone(self) -> None:
        with self._changed:
            gone = [each for each, w in self._workers.items() if w.is_leaving or not self._mailbox.has(each)]
        for worker_id in gone:
            self._drop(worker_id, is_silent=False)

    def _drop(self, worker_id: int, is_silent: bool) -> None:
        with self._changed:
            self._workers.pop(worker_id, None)
            self._mailbox.detach(worker_id)
        self.members = [each for each in self.members if each != worker_id]
        self.silent_ids += [worker_id] * is_silent

    def _send_state(self, members: Iterable[int], indexes: Iterable[int]) -> None:
        members = list(members)
        values: dict[int, Array] = {}
        for index in [*indexes, None] if members else []:
            if index is not None:
                values[index] = self._replica.read(index)
            if index is None or sum(each.nbytes for each in values.values()) > _STATE_MESSAGE_BYTES:
                for member in members:
                    self._send(member, "state", {"indexes": list(values)}, list(values.values()))
                values = {}

    def _teach(self, worker_id: int, program: int, recipes: dict[str, Recipe]) -> None:
        with contextlib.suppress(TurnFailed):  # it is dropped at the next step
            for kind, recipe in recipes.items():
                self._send(worker_id, kind, {"program": program, "recipe": recipe.fields}, recipe.arrays)

    def _send(self, member: int, kind: str, fields: Header, arrays: Sequence[Array | bytes] = ()) -> None:
        self._mailbox.send(member, {"kind": kind, "turn": self._turn, **fields}, arrays)

    def _own_turn(self) -> Turn:
        return Turn(self._mailbox, [CHIEF, *self.members], 0, self._turn, self._replica.vectors)

    def _note(self, worker_id: int, notice: Header) -> None:
        if notice["kind"] == "communicator":
            self.collective.note(worker_id, notice)
            return
        with self._changed:
            if (worker := self._workers.get(worker_id)) is None:
                return
            if notice["kind"] == "loaded":
                worker.program, worker.ready_at = notice["program"], time.monotonic()
            else:
                worker.is_leaving = self._must_regroup = True
            self._changed.notify_all()
        self._on_change()
