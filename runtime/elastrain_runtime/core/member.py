"""An added worker's side of training together. It only does as the chief says: see `coordinator`."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import asdict

from elastrain_runtime.core.balance import Stopwatch
from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer
from elastrain_runtime.core.collectives.collective import Turn
from elastrain_runtime.core.errors import Declined, LinkLost
from elastrain_runtime.core.exchange import ToAll, ToChief, compute_subtree
from elastrain_runtime.core.link import Array, Header, Link
from elastrain_runtime.core.mailbox import CHIEF, Mailbox, TurnFailed
from elastrain_runtime.core.rendezvous import Network
from elastrain_runtime.core.replica import Recipe, Replica, Result, checksum_of_result, checksum_of_state
from elastrain_runtime.core.tree_sum import Tree

_IDLE_SECONDS = 0.5


class Member:
    def __init__(
        self,
        worker_id: int,
        network: Network,
        load: Callable[[Recipe], Replica],
        silence_seconds: float,
        collectives: Collectives | None = None,
    ) -> None:
        self._collectives = collectives or Collectives(NcclOffer())
        self._id, self._network, self._load, self._silence = worker_id, network, load, silence_seconds
        self._mailbox = Mailbox()
        self._replica: Replica
        self._program = 0
        self._measuring: tuple[int, Recipe] | None = None
        self._worker_ids: list[int] = []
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
            self._collectives.abort()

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
                case "build communicator":
                    self._collectives.build(self._own_turn(turn), command["id"], self._tell_the_chief)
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
            self._tell_the_chief({"kind": "give up", "turn": turn, "why": str(failure)})
            self._collectives.abort()

    def _tell_the_chief(self, header: Header) -> None:
        with contextlib.suppress(TurnFailed):
            self._mailbox.send(CHIEF, header)

    def _own_turn(self, number: int) -> Turn:
        return Turn(
            self._mailbox, self._worker_ids, self._worker_ids.index(self._id), number, self._replica.vectors
        )

    def _regroup(self, command: Header) -> None:
        turn = command["turn"]
        news = {"missed_a_turn": self._missed_a_turn, "nccl": asdict(self._collectives.offer)}
        self._mailbox.send(CHIEF, {"kind": "heard", "turn": turn, **news})
        self._missed_a_turn = False
        self._worker_ids = [CHIEF, *(worker_id for worker_id, _ in command["peers"])]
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
        *sizes, counts = command["tree"]
        tree = Tree(*sizes)._replace(counts=tuple(counts))
        parts, first = command["parts"], command["commit_inputs"]
        each = (len(arrays) - first) // max(len(parts), 1)
        inputs = {part: arrays[first + at * each : first + (at + 1) * each] for at, part in enumerate(parts)}
        turn, collective = self._own_turn(command["turn"]), self._collectives.chosen(command["is_nccl"])
        if updates := dict(command["updates"]):
            arrival = collective.start(turn, {}, {0: list(updates.values())})
            for index, vector in zip(updates, arrival(None)[0], strict=True):
                self._replica.update(index, vector)
        note = (
            {"audit": checksum_of_result(self._replica.compute(inputs[0]), turn.vectors)}
            if 0 in inputs
            else {}
        )
        exchange = (ToAll if command["all_commit"] else ToChief)(turn, collective, tree, command["sums"])
        stopwatch, doubted = Stopwatch(turn.vectors, command["is_timed"]), []

        def compute(part: int) -> Result:
            result = self._replica.compute(inputs[part])
            if part in command["doubted"]:
                doubted.append(checksum_of_result(result, turn.vectors))
            return result

        for span in tree.subtrees_of(turn.workers, turn.rank):
            stopwatch.start()
            subtree = compute_subtree(tree, span, compute, turn.vectors, {})
            stopwatch.stop(subtree.sums)
            exchange.add_own(span, subtree)
        exchange.report(note | {"doubted": doubted, "seconds": stopwatch.seconds})
        total = exchange.total(None)
        if command["all_commit"]:
            self._replica.commit(total, arrays[:first])

    def _measure(self, batch: list[Array]) -> list[Array]:
        if self._measuring and self._measuring[0] == self._program:
            self._replica.learn_to_measure(self._measuring[1])
            self._measuring = None
        return self._replica.measure(batch)
