"""The chief's side of the other workers that make batches. They stay from one call to `fit` to the next."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from elastrain_runtime.core.errors import LinkLost
from elastrain_runtime.core.link import Array, Header, Link
from elastrain_runtime.data.recipe import Order, Recipe

_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 16.0


class Reply(NamedTuple):
    batch: list[Array]
    seconds: float
    """How long the work took there."""
    error: str
    has_changed: bool
    """Whether the error is that the script's objects have changed."""


class Maker:
    """No call waits for the worker, which may be frozen. A future fails with LinkLost once it has gone."""

    def __init__(self, link: Link, is_data_worker: bool) -> None:
        self.link, self.is_data_worker = link, is_data_worker
        self.is_lost = False
        self.rests_until = 0.0
        self._rest_seconds = _FIRST_REST_SECONDS
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._awaited: dict[int, Future[Reply]] = {}
        self._ordered_at: dict[int, float] = {}
        self._outbox: queue.SimpleQueue[tuple[Header, Sequence[Array]] | None] = queue.SimpleQueue()
        for loop in (self._send_all, self._receive_all):
            threading.Thread(target=self._until_lost, args=[loop], name="maker", daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        """For how long its oldest order has gone unanswered."""
        with self._lock:
            now = time.monotonic()
            return now - min(self._ordered_at.values(), default=now)

    def load(self, name: str, recipe: Recipe, earlier: Recipe | None) -> Future[Reply]:
        """`earlier` is the one that it holds for this input."""
        held = earlier.parts if earlier else {}
        sent = [part for part in recipe.parts if part not in held]
        request: Header = {"do": "load", "input": name, "loader": recipe.loader, "settings": recipe.settings}
        request |= {"lanes": recipe.lanes, "sent": sent, "kept": [p for p in recipe.parts if p in held]}
        return self._ask(request, [recipe.parts[part] for part in sent])

    def make(self, name: str, order: Order) -> Future[Reply]:
        return self._ask({"do": "make", "input": name, "settings": order.settings}, order.element)

    def forget(self, name: str) -> None:
        self._outbox.put(({"do": "forget", "input": name}, ()))

    def rest(self) -> None:
        """Longer each time in a row, so that one that is always slow holds up few steps."""
        now = time.monotonic()
        is_relapse = now - self.rests_until < 2 * _LONGEST_REST_SECONDS
        longer = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)
        self._rest_seconds = longer if is_relapse else _FIRST_REST_SECONDS
        self.rests_until = now + self._rest_seconds

    def _ask(self, request: Header, arrays: Sequence[Array]) -> Future[Reply]:
        future: Future[Reply] = Future()
        with self._lock:
            if self.is_lost:
                future.set_exception(LinkLost("the worker has gone"))
                return future
            number = next(self._ids)
            self._awaited[number] = future
            if request["do"] == "make":
                self._ordered_at[number] = time.monotonic()
        self._outbox.put((request | {"id": number}, arrays))
        return future

    def _send_all(self) -> None:
        while message := self._outbox.get():
            self.link.send(*message)

    def _receive_all(self) -> None:
        while True:
            header, batch = self.link.receive()
            with self._lock:
                future = self._awaited.pop(header["id"], None)
                self._ordered_at.pop(header["id"], None)
            if future:
                error, has_changed = header.get("error", ""), header.get("has_changed", False)
                future.set_result(Reply(batch, header.get("seconds", 0.0), error, has_changed))

    def _until_lost(self, loop: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(LinkLost):
                loop()
        finally:
            self.link.close()
            self._outbox.put(None)
            with self._lock:
                self.is_lost, awaited, self._awaited = True, self._awaited, {}
            for future in awaited.values():
                future.set_exception(LinkLost("the worker has gone"))


class Makers:
    """Any thread may use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._added: list[Maker] = []

    def add(self, link: Link, is_data_worker: bool) -> None:
        """The worker runs `serve` on its end. It drops out when either end closes the link."""
        with self._lock:
            self._added = [*self.present, Maker(link, is_data_worker)]

    @property
    def present(self) -> list[Maker]:
        return [maker for maker in self._added if not maker.is_lost]

    @property
    def data_workers(self) -> int:
        return sum(maker.is_data_worker for maker in self.present)

    def silent_links(self, seconds: float) -> list[Link]:
        """Of the data workers that have left an order unanswered for that long."""
        return [each.link for each in self.present if each.is_data_worker and each.silent_seconds > seconds]
