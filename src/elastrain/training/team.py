"""The chief's side of training together: who the members are, and one step across all of them.

The chief's state is the only truth. After any failure it forms a new generation from whoever still answers,
copies its state to them, and does the step again. So a step is committed once, or not at all.

    chief                          member
    regroup(rank, size)      ->
                             <-    address(step)
    addresses(copy)          ->                     then Gloo connects, and broadcasts the state
    step(position, edits)    ->                     then Gloo broadcasts what callbacks changed
                             <-    beat ... computed(reports, waited, leaving)
    reduce                   ->                     then Gloo sums, and all commit
    measure(batch, edits)    ->                     in validation
                             <-    beat ... computed(metrics, leaving)
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from elastrain.training.batches import WHOLE, Batch, Place, Share, serialize
from elastrain.training.channel import Message, readable
from elastrain.training.cut_batches import CutBatches
from elastrain.training.engine import Engine, LinkError, Vector
from elastrain.training.gloo_engine import GlooEngine
from elastrain.training.lobby import Lobby, Member, silence_seconds
from elastrain.training.preparation import Prepared
from elastrain.training.split_step import SplitStep
from elastrain.training.tree_sum import finish_sum, share_of
from elastrain.training.validation_step import ValidationStep
from elastrain.training.variables import pack

# Workers that are added or warned together come or go together, if they are this close.
_NEWCOMER_WAIT_SECONDS = 5.0
_LEAVER_WAIT_SECONDS = 0.15
_MAX_UNEXPLAINED_FAILURES = 3


class Resized(NamedTuple):
    from_workers: int
    to_workers: int
    step: int
    pause_seconds: float


class Team:
    def __init__(
        self,
        prepared: Prepared,
        seed: int,
        lobby: Lobby | None = None,
        on_regrouped: Callable[[list[int], Resized], None] = lambda member_ids, resized: None,
    ) -> None:
        """`on_regrouped` is called after a new generation's first commit."""
        self._prepared, self._lobby, self._on_regrouped = prepared, lobby, on_regrouped
        self.seed = seed
        self._engine: Engine | None = None
        self._generation = 0
        self._committed_by = (0, 1)  # the generation and the size of the last commit
        self._broken = False
        self._copy_is_due = False
        """Some edits may not have reached the members."""
        self._before_callbacks: list[Any] | None = None
        self._durations: deque[float] = deque(maxlen=51)
        self._held: tuple[Place, Share, Batch | None] | None = None
        self.members: list[Member] = []
        self.silent_ids: list[int] = []
        self.wanted_size = 1

    def watch_for_edits(self) -> None:
        """Call before code that may assign variables. Its changes reach the members with the next step."""
        if self.members and self._before_callbacks is None:
            self._before_callbacks = self._prepared.shared.snapshot()

    def has_batch(self, place: Place) -> bool:
        return self._fetch(place) is not None

    def batch(self, place: Place) -> Batch:
        """With at least the rows that the chief needs for the present members."""
        with self._prepared.inputs.generators.released():
            batch = self._fetch(place)
        assert batch is not None
        return batch

    def step(self, step: int, place: Place) -> Any:
        code, batch = self._prepared.step, self.batch(place)
        if not isinstance(code, SplitStep):
            return code.run(batch)
        if not batch.has_rows:
            raise ValueError("The arrays of a batch differ in their first dimension, so it cannot be split.")
        began, failures = time.monotonic(), 0
        edits, spans = self._take_edits(), code.spans(len(batch))
        totals = code.totals(batch, spans)
        command = {"seed": self.seed, "step": step, "place": place, "edits": edits}
        while True:
            count = len(self.members)
            try:
                if self._broken or self._copy_is_due or self._change_is_due(began):
                    self._regroup(step, code.parts)
                batch = self.batch(place)
                self._hand_out(batch, spans, command | {"totals": totals.tolist(), "rows": len(batch)})
                self._send_state(edits)
                subtrees, reports = code.compute(batch, self.seed, step, totals, len(self.members) + 1, 0)
                if self._engine is not None:
                    replies = self._await_results()
                    reports = np.concatenate(
                        [reports, *(each.reshape(-1, code.report_length) for each in replies if each.size)]
                    )
                    self._tell_all("reduce")
                    subtrees = [finish_sum(code.parts, subtrees, self._engine)]
                break
            except LinkError as error:
                self._engine, self._broken = None, True
                failures = failures + 1 if len(self.members) >= count else 0
                if failures > _MAX_UNEXPLAINED_FAILURES and self.members:
                    self._dismiss(self.members[-1], "decline", reason=f"its workers cannot connect ({error})")
                    failures = 0
        logs = code.commit(subtrees[0], code.merge(reports, spans))
        self._note_commit(step, time.monotonic() - began)
        return logs

    def measure(self, code: ValidationStep, batches: Iterator[Batch]) -> Iterator[Vector]:
        """What each validation batch adds to the metrics, in order. Members take whole batches in turn."""
        edits = self._take_edits()
        self.watch_for_edits()
        while group := list(itertools.islice(batches, len(self.members) + 1)):
            if self._broken or any(member.leaving_since for member in self.members):
                self._copy_is_due |= bool(edits)
                yield from map(code.measure, group)
                continue
            try:
                for rank, member in enumerate(self.members, 1):
                    payload, sizes = serialize(group[rank].rows() if rank < len(group) else [])
                    self._tell(member, "measure", payload, sizes=sizes, edits=edits)
                self._send_state(edits)
                measured = [code.measure(group[0]), *self._await_results()][: len(group)]
                edits = []
            except LinkError:
                self._engine, self._broken, self._copy_is_due = None, True, True
                measured = [code.measure(batch) for batch in group]
            yield from measured
        self._copy_is_due |= bool(edits)

    def disband(self) -> None:
        self._engine = None
        if self._lobby:
            self._lobby.close()
        for member in self.members:
            self._dismiss(member, "finished")

    def _fetch(self, place: Place) -> Batch | None:
        batches, share = self._prepared.batches, WHOLE
        if self.members and isinstance(batches, CutBatches) and self._members_make_their_rows():
            share = Share.of(self._prepared.step.parts, len(self.members) + 1, 0)
        if self._held is None or self._held[0] != place or self._held[1] not in (share, WHOLE):
            self._held = place, share, batches.batch(self.seed, place, share)
        return self._held[2]

    def _members_make_their_rows(self) -> bool:
        batches = self._prepared.batches
        if not isinstance(batches, CutBatches):
            return batches.is_addressable
        is_alike = all(member.has_same_data for member in self.members)
        return batches.is_addressable and is_alike and not self._needs_all_rows

    @functools.cached_property
    def _needs_all_rows(self) -> bool:
        """The chief does, to find a loss's divisors in the masks and weights."""
        code, sample = self._prepared.step, self._prepared.batches.sample()
        return isinstance(code, SplitStep) and bool(code.totals(sample, code.spans(len(sample))).size)

    def _enlist_members_as_makers(self) -> None:
        able = [member for member in self.members if member.batch_address and member.has_same_data]
        self._prepared.inputs.remotes.use([(m.worker_id, m.batch_address) for m in able], are_trainers=True)

    def _take_edits(self) -> list[int]:
        snapshot, self._before_callbacks = self._before_callbacks, None
        return [] if snapshot is None else self._prepared.shared.changed_since(snapshot)

    def _change_is_due(self, now: float) -> bool:
        if any(m.leaving_since and now - m.leaving_since > _LEAVER_WAIT_SECONDS for m in self.members):
            return True
        if self.members and readable([member.channel for member in self.members], 0):
            return True  # between steps a member has nothing to say, unless it failed or is gone
        waiting = self._lobby.waiting if self._lobby else []
        if not waiting or len(self.members) + 1 >= self._prepared.step.parts:
            return False
        all_are_here = 1 + len(self.members) + len(waiting) >= self.wanted_size
        return all_are_here or now - waiting[0].arrived_at > _NEWCOMER_WAIT_SECONDS

    def _regroup(self, step: int, parts: int) -> None:
        self._engine = None
        self._generation += 1
        for member in self.members:
            if member.leaving_since:
                self._dismiss(member, "leave")
        self.members = [*self.members, *(self._lobby.take_waiting() if self._lobby else [])]
        self._drop_the_dead()
        for member in self.members[parts - 1 :]:
            self._dismiss(member, "finished")  # it comes back to the lobby, for when a leaver has left
        if self._lobby and self.members:
            size, copy = len(self.members) + 1, False
            for rank, member in enumerate(self.members, 1):
                self._tell(member, "regroup", rank=rank, size=size)

            def swap_addresses(own: bytes) -> list[bytes]:
                nonlocal copy
                replies = self._await_all("address")
                copy = self._copy_is_due or any(reply.fields["step"] != step for reply in replies)
                addresses = [own, *(bytes(reply.payload) for reply in replies)]
                self._tell_all("addresses", addresses=[address.hex() for address in addresses], copy=copy)
                return addresses

            self._engine = GlooEngine(0, size, self._lobby.host, swap_addresses, silence_seconds())
            if copy:
                self._send_state(self._prepared.shared.everything)
        self._broken = self._copy_is_due = False
        self._enlist_members_as_makers()

    def _hand_out(self, batch: Batch, spans: list[tuple[int, int]], command: dict[str, Any]) -> None:
        for rank, member in enumerate(self.members, 1):
            if self._members_make_their_rows():
                self._tell(member, "step", data_workers=self._prepared.inputs.remotes.data_workers, **command)
            else:
                first, end = share_of(len(spans), len(self.members) + 1, rank)
                start, stop = spans[first][0], spans[end - 1][1]
                payload, sizes = serialize(batch.rows(start, stop))
                self._tell(member, "step", payload, sizes=sizes, first_row=start, **command)

    def _send_state(self, indexes: Iterable[int]) -> None:
        if self._engine is not None and indexes:
            values = self._prepared.shared.snapshot()
            self._engine.broadcast(pack(values[index] for index in indexes))

    def _await_results(self) -> list[Vector]:
        replies = self._await_all("computed")
        self._prepared.inputs.meter.note(
            max((each.fields["waited"] for each in replies), default=0.0), 0.0, 0
        )
        for member, reply in zip(self.members, replies, strict=True):
            if reply.fields["leaving"] and not member.leaving_since:
                member.leaving_since = time.monotonic()
        return [np.frombuffer(reply.payload) for reply in replies]

    def _await_all(self, kind: str) -> list[Message]:
        """One reply from each member. A member that is computing beats, so a slow step is not silence."""
        replies: dict[int, Message] = {}
        deadlines = {id(member): time.monotonic() + silence_seconds() for member in self.members}
        while pending := [member for member in self.members if id(member) not in replies]:
            ready = readable(
                [m.channel for m in pending], min(deadlines[id(m)] for m in pending) - time.monotonic()
            )
            for member in pending:
                if member.channel in ready:
                    message = self._hear(member)
                    deadlines[id(member)] = time.monotonic() + silence_seconds()
                    if message.fields["generation"] == self._generation and message.kind != "beat":
                        if message.kind != kind:
                            member.has_same_data &= not message.fields.get("lacks_rows")
                            raise LinkError(message.fields.get("error", message.kind))
                        replies[id(member)] = message
                elif time.monotonic() > deadlines[id(member)]:
                    self.silent_ids = [*self.silent_ids, member.worker_id]
                    self._drop(member)
                    raise LinkError(f"worker {member.worker_id} is silent")
        return [replies[id(member)] for member in self.members]

    def _drop_the_dead(self) -> None:
        for member in self.members:
            with contextlib.suppress(LinkError):
                while readable([member.channel], 0):
                    self._hear(member)

    def _hear(self, member: Member) -> Message:
        try:
            return member.channel.receive()
        except LinkError:
            self._drop(member)
            raise

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for member in self.members:
            self._tell(member, kind, **fields)

    def _tell(self, member: Member, kind: str, payload: bytes = b"", **fields: Any) -> None:
        try:
            member.channel.send(kind, payload, generation=self._generation, **fields)
        except LinkError:
            self._drop(member)
            raise

    def _dismiss(self, member: Member, kind: str, **fields: Any) -> None:
        with contextlib.suppress(LinkError):
            self._tell(member, kind, **fields)
        self._drop(member)

    def _drop(self, member: Member) -> None:
        member.channel.close()
        self.members = [
            other for other in self.members if other is not member
        ]  # the reporter reads the old list
        self._enlist_members_as_makers()

    def _note_commit(self, step: int, seconds: float) -> None:
        (generation, size_before), size = self._committed_by, len(self.members) + 1
        if generation != self._generation:
            self._committed_by = self._generation, size
            usual = statistics.median(self._durations) if self._durations else 0.0
            resized = Resized(size_before, size, step, max(seconds - usual, 0.0))
            self._on_regrouped([member.worker_id for member in self.members], resized)
        self._durations.append(seconds)
