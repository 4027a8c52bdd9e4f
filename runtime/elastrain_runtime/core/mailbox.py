"""A worker's links to the others.

Each is read by a thread of its own, so that no two senders block each other. Each attempt at anything has a
turn, which the chief counts. What is left over from an earlier turn is
dropped.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from elastrain_runtime.core.errors import LinkLost
from elastrain_runtime.core.link import Array, Header, Link

Message = tuple[Header, list[Array]]

CHIEF = 0
"""What the others call the chief. Workers' own ids are positive."""


class TurnFailed(Exception):
    def __init__(self, why: str, culprit: int | None = None) -> None:
        super().__init__(why)
        self.culprit = culprit
        """The worker that has gone or fallen silent, if that is known."""


@dataclass
class _Peer:
    link: Link
    messages: deque[Message] = field(default_factory=deque)
    is_lost: bool = False


class Mailbox:
    def __init__(self, on_notice: Callable[[int, Header], None] = lambda sender, notice: None) -> None:
        """A notice is a message that belongs to no turn. The end of a link is the notice "lost"."""
        self._on_notice = on_notice
        self._changed = threading.Condition()
        self._peers: dict[int, _Peer] = {}
        self._failed_turn = 0
        self._failure = ""

    def attach(self, worker_id: int, link: Link) -> None:
        self.detach(worker_id)
        with self._changed:
            peer = self._peers[worker_id] = _Peer(link)
            self._changed.notify_all()
        threading.Thread(target=self._read, args=(worker_id, peer), name="mailbox", daemon=True).start()

    def detach(self, worker_id: int) -> None:
        with self._changed:
            if peer := self._peers.pop(worker_id, None):
                peer.link.close()
            self._changed.notify_all()

    def keep_only(self, worker_ids: Sequence[int]) -> None:
        for worker_id in set(self._peers) - set(worker_ids):
            self.detach(worker_id)

    def has(self, worker_id: int) -> bool:
        peer = self._peers.get(worker_id)
        return peer is not None and not peer.is_lost

    def await_link(self, worker_id: int, turn: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.has(worker_id) or self._failed_turn >= turn, seconds)
        if not self.has(worker_id):
            raise TurnFailed("it did not connect", worker_id)

    def send(self, receiver: int, header: Header, arrays: Sequence[Array | bytes] = ()) -> None:
        try:
            self._peers[receiver].link.send(header, arrays)
        except (LinkLost, KeyError) as error:
            raise TurnFailed(str(error), receiver) from None

    def take(self, sender: int, kind: str, turn: int, deadline: float | None = None) -> Message:
        """Raises TurnFailed at the deadline, if the sender is lost, or if anyone gives the turn up."""
        with self._changed:
            while True:
                messages = self._peers[sender].messages if sender in self._peers else deque()
                while messages and messages[0][0]["turn"] < turn:
                    messages.popleft()
                for place, message in enumerate(messages):
                    if (message[0]["kind"], message[0]["turn"]) == (kind, turn):
                        del messages[place]
                        return message
                self.require_hope([sender], turn)
                if deadline is not None and time.monotonic() >= deadline:
                    raise TurnFailed("it made no progress", sender)
                self._changed.wait(None if deadline is None else deadline - time.monotonic())

    def require_hope(self, awaited: Iterable[int], turn: int) -> None:
        """Raises TurnFailed if one of these is lost, or if anyone has given the turn up."""
        for worker_id in awaited:
            if not self.has(worker_id):
                raise TurnFailed("its link was lost", worker_id)
        if self._failed_turn >= turn:
            raise TurnFailed(self._failure)

    def next_from(self, sender: int, seconds: float) -> Message | None:
        """Whatever comes next. Raises LinkLost."""
        with self._changed:
            peer = self._peers[sender]
            self._changed.wait_for(lambda: peer.messages or peer.is_lost, seconds)
            if peer.is_lost and not peer.messages:
                raise LinkLost("the connection was closed")
            return peer.messages.popleft() if peer.messages else None

    def _read(self, sender: int, peer: _Peer) -> None:
        try:
            while True:
                header, arrays = peer.link.receive()
                if "turn" not in header:
                    self._on_notice(sender, header)
                    continue
                with self._changed:
                    if header["kind"] != "give up":
                        peer.messages.append((header, arrays))
                    elif header["turn"] > self._failed_turn:
                        self._failed_turn, self._failure = header["turn"], header["why"]
                    self._changed.notify_all()
                del arrays  # or a whole gradient would stay alive until the next message
        except LinkLost:
            with self._changed:
                peer.is_lost = True
                self._changed.notify_all()
                is_current = self._peers.get(sender) is peer
            if is_current:
                self._on_notice(sender, {"kind": "lost"})
