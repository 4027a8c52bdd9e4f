"""Keeps an input's next batches on their way, and has the chief make any that another worker fails to.

Data workers are asked first. What they have no room for goes to the trainers in turn, the chief included.
A worker gets orders only once it has loaded the recipe, and has made a trial batch with the chief's bits.
"""

import functools
import statistics
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from elastrain_runtime.core.link import Array
from elastrain_runtime.data.makers import Maker, Makers, Reply
from elastrain_runtime.data.place import Course, Place
from elastrain_runtime.data.recipe import Order, Recipe, StateChanged, digest_of
from elastrain_runtime.data.scaling import Meter

MAX_AHEAD = 128
MAX_AHEAD_BYTES = 1024**3

_LEAST_PATIENCE_SECONDS = 0.25


class Source(Protocol):
    lanes: int
    """How many threads call `make` at once. With none, an order's element is the batch itself."""

    def order(self, seed: int, place: Place) -> Order | None:
        """None past the end of the round. One thread at a time calls it, mostly in the order of training."""

    def make(self, order: Order) -> list[Array]: ...

    def for_sending(self, order: Order) -> Order: ...


class Offer(NamedTuple):
    """What other workers need in order to help."""

    recipe: Recipe
    trial: Order
    trial_digest: str


@dataclass(eq=False)
class _Ticket:
    place: Place
    order: Order | None = None
    is_taken: bool = False
    maker: Maker | None = None
    """None is the chief."""
    taken_at: float = 0.0
    must_be_local: bool = False
    is_done: bool = False
    outcome: list[Array] | BaseException | None = None
    """None past the end of the round."""
    seconds: float = 0.0


@dataclass
class _Standing:
    """Of another worker."""

    recipe: Recipe | None = None
    is_preparing: bool = False
    has_passed_trial: bool = False
    is_refused: bool = False
    is_late: bool = False
    """It gets no more orders until it has answered."""


class Feed:
    def __init__(
        self, name: str, seed: int, source: Source, course: Course, makers: Makers, meter: Meter
    ) -> None:
        self._name, self._seed, self._source, self.course = name, seed, source, course
        self._makers, self._meter = makers, meter
        self.offer: Offer | None = None
        """Change it only after `clear`. Without one, the chief makes every batch."""
        self.looks_ahead = True
        self.refusal = ""
        """Why a worker cannot help, as a clause."""
        self._changed = threading.Condition()
        self._reader = ThreadPoolExecutor(1, f"{name}-head")
        self._lanes = ThreadPoolExecutor(max(source.lanes, 1), f"{name}-tail")
        self._is_reading = False
        self._tickets: deque[_Ticket] = deque()
        self._standings: dict[Maker, _Standing] = {}
        self._busy: Counter[Maker | None] = Counter()
        self._last_asked: dict[Maker | None, float] = {}
        self._making_seconds = deque([0.0], maxlen=15)
        self._batch_bytes = 0

    @property
    def helpers(self) -> int:
        """The workers that get orders."""
        with self._changed:
            return sum(map(self._is_ready, self._makers.present))

    @property
    def is_refused_by_all(self) -> bool:
        """Whether workers have been tried, and none of them could help."""
        with self._changed:
            standings = self._standings.values()
            return bool(self.refusal) and all(s.is_refused or not s.has_passed_trial for s in standings)

    def take(self, place: Place) -> list[Array] | None:
        """None past the end of the round. Raises what reading or making this batch raised in the chief."""
        began = time.monotonic()
        with self._changed:
            while self._tickets and self._tickets[0].place != place:
                self._tickets.popleft()
            if not self._tickets:
                self._tickets.append(_Ticket(place))
            ticket = self._tickets[0]
            was_ready = ticket.is_done
            self._dispatch()
            while not ticket.is_done:
                self._await(ticket, began)
        if isinstance(ticket.outcome, BaseException):
            raise ticket.outcome
        waited = 0.0 if was_ready else time.monotonic() - began
        self._meter.note(waited, ticket.seconds / max(self._source.lanes, 1))
        return ticket.outcome

    def clear(self) -> None:
        """Drops what was made ahead. Once it returns, this process reads and makes nothing until `take`."""
        with self._changed:
            self._tickets.clear()
            self._changed.wait_for(lambda: not (self._is_reading or self._busy[None]))

    def close(self) -> None:
        self.clear()
        with self._changed:
            self.offer = None
            for maker in self._standings:
                maker.forget(self._name)
            self._standings = {}
        self._reader.shutdown()
        self._lanes.shutdown()

    def _await(self, ticket: _Ticket, since: float) -> None:
        """Once the wait is as long as making two batches, making this one again is the lesser evil."""
        patience = max(2 * statistics.median_high(self._making_seconds), _LEAST_PATIENCE_SECONDS)
        if (maker := ticket.maker) is None:
            self._changed.wait(patience)
        elif (left := max(since, ticket.taken_at) + patience - time.monotonic()) > 0:
            self._changed.wait(left)
        else:
            self._standings[maker].is_late = ticket.must_be_local = True
            for each in self._tickets:
                if each.maker is maker and not each.is_done:
                    each.is_taken, each.maker = False, None
            self._dispatch()

    # Who does what. All of these run with the lock held.

    def _dispatch(self) -> None:
        if not self._tickets:
            return
        makers: list[Maker | None] = [None]
        for maker in self._makers.present if self.offer else []:
            self._prepare(maker)
            if self._is_ready(maker):
                makers.append(maker)
        self._plan(2 * sum(map(self._slots, makers)) + 2 if self.looks_ahead else 1)
        for ticket in list(self._tickets):
            if ticket.is_taken or ticket.is_done or ticket.order is None:
                continue
            free = [each for each in makers if self._busy[each] < self._slots(each)]
            if not free:
                return
            if not ticket.must_be_local:
                self._start(ticket, ticket.order, min(free, key=self._preference))
            elif None in free:
                self._start(ticket, ticket.order, None)

    def _plan(self, length: int) -> None:
        """Where the next batch stands is known only once the last has been read, so one is read at a time."""
        if self._is_reading:
            return
        last = self._tickets[-1]
        if last.order or last.is_done:
            length = min(length, MAX_AHEAD, max(MAX_AHEAD_BYTES // max(self._batch_bytes, 1), 2))
            place = self.course.after(last.place, last.is_done and last.outcome is None)
            if place is None or len(self._tickets) >= length or isinstance(last.outcome, BaseException):
                return
            self._tickets.append(_Ticket(place))
        self._is_reading = True
        self._reader.submit(self._read, self._tickets[-1])

    def _is_ready(self, maker: Maker) -> bool:
        standing = self._standings.get(maker)
        if not (self.offer and standing and standing.recipe is self.offer.recipe):
            return False
        is_fit = standing.has_passed_trial and not (standing.is_refused or standing.is_preparing)
        return is_fit and not standing.is_late and maker.rests_until < time.monotonic()

    def _slots(self, maker: Maker | None) -> int:
        """Another process has one order in reserve, so that it is not idle while an answer travels."""
        return max(self._source.lanes, 1) + (maker is not None)

    def _preference(self, maker: Maker | None) -> tuple[bool, int, float]:
        return not (maker and maker.is_data_worker), self._busy[maker], self._last_asked.get(maker, 0.0)

    def _start(self, ticket: _Ticket, order: Order, maker: Maker | None) -> None:
        ticket.is_taken, ticket.maker = True, maker
        ticket.taken_at = self._last_asked[maker] = time.monotonic()
        self._busy[maker] += 1
        if maker:
            reply = maker.make(self._name, self._source.for_sending(order))
            reply.add_done_callback(functools.partial(self._on_made, ticket, maker))
        else:
            self._lanes.submit(self._make, ticket, order)

    def _prepare(self, maker: Maker) -> None:
        assert self.offer
        standing = self._standings.setdefault(maker, _Standing())
        if not (standing.is_refused or standing.is_preparing or standing.recipe is self.offer.recipe):
            earlier, standing.recipe, standing.is_preparing = standing.recipe, self.offer.recipe, True
            reply = maker.load(self._name, self.offer.recipe, earlier)
            reply.add_done_callback(functools.partial(self._on_loaded, maker, standing, self.offer))

    def _refuse(self, standing: _Standing, why: str) -> None:
        standing.is_refused, self.refusal = True, why

    def _finish(self, ticket: _Ticket, outcome: list[Array] | BaseException | None, seconds: float) -> None:
        if not ticket.is_done:
            ticket.is_done, ticket.outcome, ticket.seconds = True, outcome, seconds
            if isinstance(outcome, list):
                self._making_seconds.append(seconds)
                self._batch_bytes = sum(array.nbytes for array in outcome)
            self._changed.notify_all()

    # On other threads

    def _read(self, ticket: _Ticket) -> None:
        order, failure = None, None
        try:
            order = self._source.order(self._seed, ticket.place)
        except BaseException as error:
            failure = error
        with self._changed:
            self._is_reading, ticket.order = False, order
            if order is None or not self._source.lanes:
                self._finish(ticket, order.element if order else failure, 0.0)
            self._dispatch()
            self._changed.notify_all()

    def _make(self, ticket: _Ticket, order: Order) -> None:
        outcome: list[Array] | BaseException
        began = time.monotonic()
        try:
            outcome = self._source.make(order)
        except BaseException as error:
            outcome = error
        with self._changed:
            self._busy[None] -= 1
            self._finish(ticket, outcome, time.monotonic() - began)
            self._dispatch()
            self._changed.notify_all()

    def _on_loaded(self, maker: Maker, standing: _Standing, offer: Offer, future: Future[Reply]) -> None:
        with self._changed:
            if future.exception() or self._standings.get(maker) is not standing:
                return
            if error := future.result().error:
                self._refuse(standing, f"another worker could not load it ({error})")
            elif standing.has_passed_trial:
                standing.is_preparing = False
                self._dispatch()
            else:
                reply = maker.make(self._name, offer.trial)
                reply.add_done_callback(functools.partial(self._on_tried, standing, offer))

    def _on_tried(self, standing: _Standing, offer: Offer, future: Future[Reply]) -> None:
        with self._changed:
            if future.exception():
                return
            if error := future.result().error:
                self._refuse(standing, f"another worker could not make a batch of it ({error})")
            elif digest_of(future.result().batch) != offer.trial_digest:
                self._refuse(standing, "another worker's trial batch differs from the chief's")
            else:
                standing.is_preparing, standing.has_passed_trial = False, True
                self._dispatch()

    def _on_made(self, ticket: _Ticket, maker: Maker, future: Future[Reply]) -> None:
        reply = None if future.exception() else future.result()
        with self._changed:
            self._busy[maker] -= 1
            if (standing := self._standings.get(maker)) is None:
                return
            if standing.is_late and not self._busy[maker]:
                standing.is_late = False
                maker.rest()
            if reply and reply.has_changed:
                self._finish(ticket, StateChanged(), reply.seconds)
            elif reply and not reply.error:
                self._finish(ticket, reply.batch, reply.seconds)
            else:
                why = f"another worker could not make a batch of it ({reply.error})" if reply else ""
                self._refuse(standing, why or self.refusal)
                if ticket.maker is maker:
                    ticket.is_taken, ticket.maker, ticket.must_be_local = False, None, True
            self._dispatch()
