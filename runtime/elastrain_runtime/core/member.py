"""An added worker's side of training together. It only does as the chief says: see `coordinator`."""

import contextlib
import threading
from collections.abc import Callable

from elastrain_runtime.core.collective import Exchange, compute_parts
from elastrain_runtime.core.errors import Declined, LinkLost
from elastrain_runtime.core.link import Array, Header, Link
from elastrain_runtime.core.mailbox import CHIEF, Mailbox, TurnFailed
from elastrain_runtime.core.rendezvous import Network
from elastrain_runtime.core.replica import Recipe, Replica, checksum_of, checksum_of_state
from elastrain_runtime.core.tree_sum import Tree

_IDLE_SECONDS = 0.5


class Member:
    def __init__(
        self, worker_id: int, network: Network, load: Callable[[Recipe], Replica], silence_seconds: float
    ) -> None:
        self._id, self._network, self._load, self._silence = worker_id, network, load, silence_seconds
        self._mailbox = Mailbox()
        self._replica: Replica
        self._program = 0
        self._measuring: tuple[int, Recipe] | None = None
        self._worker_ids: list[int] = []
        self._lengths: list[int] = []
        self._missed_a_turn = False
        self.must_leave = threading.Event()
        self.address = network.listen(lambda hello, link: self._mailbox.attach(hello["worker_id"], link))

    def serve(self, chief: Link) -> None:
        """Until the chief lets it go, or is lost. Raises Declined."""
        self._mailbox.attach(CHIEF, chief)
        has_said_so = False
        try:
            while True:
                if self.must_leave.is_set() and not has_said_so:
                    chief.send({"kind": "leaving"})
                    has_said_so = True
                if command := self._mailbox.next_from(CHIEF, _IDLE_SECONDS):
                    self._obey(*command)
                elif has_said_so:  # the chief is busy with other things, and will not miss it
                    return
        except LinkLost:
            return
        finally:
            self._mailbox.keep_only([])

    def _obey(self, command: Header, arrays: list[Array]) -> None:
        turn = command["turn"]
        try:
            match command["kind"]:
                case "load" if command["program"] > self._program:
                    vars(self).pop("_replica", None)  # two models may not fit
                    self._replica = self._load(Recipe(command["recipe"], [*arrays]))
                    self._program = command["program"]
                    self._mailbox.send(CHIEF, {"kind": "loaded", "program": self._program})
                case "learn to measure":
                    self._measuring = command["program"], Recipe(command["recipe"], [*arrays])
                case "regroup":
                    self._regroup(command)
                case "state":
                    for index, value in zip(command["indexes"], arrays, strict=True):
                        self._replica.write(index, value)
                case "step" | "measure" | "checksum" if self._missed_a_turn:
                    raise TurnFailed("a member missed the last commit")
                case "step":
                    self._step(command, arrays)
                case "measure":
                    self._mailbox.send(CHIEF, {"kind": "measured", "turn": turn}, self._measure(arrays))
                case "checksum":
                    checksum = checksum_of_state(self._replica)
                    self._mailbox.send(CHIEF, {"kind": "checksum", "turn": turn, "checksum": checksum})
                case "decline":
                    raise Declined(command["why"])
        except TurnFailed as failure:
            self._missed_a_turn = True
            with contextlib.suppress(TurnFailed):
                self._mailbox.send(CHIEF, {"kind": "give up", "turn": turn, "why": str(failure)})

    def _regroup(self, command: Header) -> None:
        turn = command["turn"]
        self._mailbox.send(CHIEF, {"kind": "heard", "turn": turn, "missed_a_turn": self._missed_a_turn})
        self._missed_a_turn = False
        self._worker_ids = [CHIEF, *(worker_id for worker_id, _ in command["peers"])]
        self._lengths = command["lengths"]
        for worker_id, address in command["peers"]:
            if worker_id < self._id and not self._mailbox.has(worker_id):
                try:
                    self._mailbox.attach(worker_id, self._network.dial(address, {"worker_id": self._id}))
                except LinkLost as error:
                    raise TurnFailed(str(error)) from None
        for worker_id in self._worker_ids:
            if worker_id > self._id:
                self._mailbox.await_link(worker_id, turn, self._silence)
        self._mailbox.send(CHIEF, {"kind": "connected", "turn": turn})

    def _step(self, command: Header, arrays: list[Array]) -> None:
        tree, parts, first = Tree(*command["tree"]), command["parts"], command["commit_inputs"]
        each = (len(arrays) - first) // max(len(parts), 1)
        inputs = {part: arrays[first + at * each : first + (at + 1) * each] for at, part in enumerate(parts)}
        note = {}
        if 0 in inputs:
            audit = self._replica.compute(inputs[0])
            note["audit"] = checksum_of(audit.sums + audit.rows)
        rank = self._worker_ids.index(self._id)
        own = compute_parts(
            tree, len(self._worker_ids), rank, lambda part: self._replica.compute(inputs[part])
        )
        exchange = Exchange(self._mailbox, self._worker_ids, rank, command["turn"], tree, self._lengths)
        exchange.offer(own, note)
        total = exchange.share(exchange.finish(own, None)[0], None)
        self._replica.commit(total, arrays[:first])

    def _measure(self, batch: list[Array]) -> list[Array]:
        if self._measuring and self._measuring[0] == self._program:
            self._replica.learn_to_measure(self._measuring[1])
            self._measuring = None
        return self._replica.measure(batch)
