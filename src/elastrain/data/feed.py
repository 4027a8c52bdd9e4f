"""Keeps a trainer's next batches on their way, and gets each one made elsewhere if its maker lets it down.

Data workers are asked first. What they have no room for goes to the trainers in turn, this one included.
"""

import statistics
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastrain.data.course import Course
from elastrain.data.opening import Opened
from elastrain.data.remotes import Remote, Remotes
from elastrain.data.scaling import Meter
from elastrain.data.source import Order, Piece
from elastrain.training.batches import WHOLE

MAX_AHEAD = 128
MAX_AHEAD_BYTES = 1024**3

_LEAST_PATIENCE_SECONDS = 0.25
_KEEP_UP_EVERY = 64

Maker = Remote | None
"""None is this process."""


@dataclass(eq=False)
class _Ticket:
    order: Order
    is_taken: bool = False
    maker: Maker = None
    taken_at: float = 0.0
    must_be_local: bool = False
    outcome: Piece | BaseException | None = None
    seconds: float = 0.0


class Feed:
    def __init__(self, opened: Opened, course: Course, remotes: Remotes, meter: Meter) -> None:
        self._opened, self._source, self._course = opened, opened.source, course
        self._remotes, self._meter = remotes, meter
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(2 * MAX_AHEAD, f"{opened.name}-feed")
        self._tickets: deque[_Ticket] = deque()
        self._busy: Counter[Maker] = Counter()
        self._last_asked: dict[Maker, float] = {}
        self._late: set[Remote] = set()
        """They get no more until they have answered."""
        self._making_seconds = deque([opened.sample_seconds], maxlen=15)
        self._piece_bytes = sum(array.nbytes for array in opened.sample.arrays)

    def take(self, order: Order) -> Piece:
        """Raises what the script's code raised for this batch, in this process."""
        began = time.monotonic()
        with self._changed:
            while self._tickets and self._tickets[0].order != order:
                self._tickets.popleft()
            if not self._tickets:
                self._tickets.append(_Ticket(order))
            ticket = self._tickets[0]
            self._dispatch()
            is_ready = ticket.outcome is not None
            while ticket.outcome is None:
                self._await(ticket, began)
            if order.place.index % _KEEP_UP_EVERY == 0 and ticket.maker:
                self._threads.submit(self._source.keep_up, order.place)
        if isinstance(ticket.outcome, BaseException):
            raise ticket.outcome
        work = ticket.seconds / order.share.fraction / self._source.lanes
        self._meter.note(0.0 if is_ready else time.monotonic() - began, work)
        return ticket.outcome

    def close(self) -> None:
        """Close the remotes first. Once it returns, none of the script's code runs for this feed."""
        with self._changed:
            self._tickets.clear()
        self._threads.shutdown()

    def _await(self, ticket: _Ticket, since: float) -> None:
        """Once the wait is as long as making two batches, making this one again is the lesser evil."""
        usual = statistics.median(self._making_seconds) / ticket.order.share.fraction
        patience = max(2 * usual, _LEAST_PATIENCE_SECONDS)
        if (remote := ticket.maker) is None:
            self._changed.wait(patience)
        elif (left := max(since, ticket.taken_at) + patience - time.monotonic()) > 0:
            self._changed.wait(left)
        else:
            self._late.add(remote)
            ticket.must_be_local = True
            for each in self._tickets:
                if each.maker is remote and each.outcome is None:
                    each.is_taken, each.maker = False, None
            self._dispatch()

    def _dispatch(self) -> None:
        now = time.monotonic()
        if not self._tickets:
            return
        is_whole = (
            self._tickets[0].order.share == WHOLE
        )  # if not, each other trainer has its own rows to make
        remotes = [
            each for each in self._remotes.all if self._source.has_tail and (is_whole or not each.is_trainer)
        ]
        makers: list[Maker] = [
            None,
            *(each for each in remotes if each not in self._late and each.rests_until < now),
        ]
        self._plan(2 * sum(map(self._slots, makers)) + 2)
        for ticket in self._tickets:
            if ticket.is_taken or ticket.outcome is not None:
                continue
            free = [each for each in makers if self._busy[each] < self._slots(each)]
            if not free:
                return
            if not ticket.must_be_local:
                self._start(ticket, min(free, key=self._preference))
            elif None in free:
                self._start(ticket, None)

    def _plan(self, length: int) -> None:
        length = min(length, MAX_AHEAD, max(MAX_AHEAD_BYTES // max(self._piece_bytes, 1), 2))
        while 0 < len(self._tickets) < length:
            last = self._tickets[-1]
            if (place := self._course.after(last.order.place, _is_past_the_end(last))) is None:
                return
            self._tickets.append(_Ticket(last.order._replace(place=place)))

    def _slots(self, maker: Maker) -> int:
        """Another process has one order in reserve, so that it is not idle while an answer travels."""
        return self._source.lanes + (maker is not None)

    def _preference(self, maker: Maker) -> tuple[bool, int, float]:
        return maker is None or maker.is_trainer, self._busy[maker], self._last_asked.get(maker, 0.0)

    def _start(self, ticket: _Ticket, maker: Maker) -> None:
        ticket.is_taken, ticket.maker = True, maker
        ticket.taken_at = self._last_asked[maker] = time.monotonic()
        self._busy[maker] += 1
        self._threads.submit(self._make, ticket, maker)

    def _make(self, ticket: _Ticket, maker: Maker) -> None:
        outcome: Piece | BaseException
        began = time.monotonic()
        try:
            if maker:
                outcome, seconds = maker.make(self._opened, ticket.order)
            else:
                outcome, seconds = self._source.make(ticket.order), time.monotonic() - began
        except BaseException as error:
            outcome, seconds = error, 0.0
        with self._changed:
            self._busy[maker] -= 1
            if maker in self._late and not self._busy[maker]:
                self._late.remove(maker)
                maker.rest()
            if ticket.outcome is None and (maker is None or isinstance(outcome, Piece)):
                self._finish(ticket, outcome, seconds)
            elif ticket.outcome is None and ticket.maker is maker:
                ticket.is_taken, ticket.maker, ticket.must_be_local = False, None, True
            self._dispatch()
            self._changed.notify_all()

    def _finish(self, ticket: _Ticket, outcome: Piece | BaseException, seconds: float) -> None:
        ticket.outcome, ticket.seconds = outcome, seconds
        if _is_past_the_end(ticket):
            while ticket in self._tickets and self._tickets[-1] is not ticket:
                self._tickets.pop()
        elif isinstance(outcome, Piece):
            self._making_seconds.append(seconds)
            self._piece_bytes = sum(array.nbytes for array in outcome.arrays)


def _is_past_the_end(ticket: _Ticket) -> bool:
    return isinstance(ticket.outcome, Piece) and not ticket.outcome.batch_rows
