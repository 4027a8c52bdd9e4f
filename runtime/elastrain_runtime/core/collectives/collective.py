"""What every collective does, and the one that needs only the job's own links."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from elastrain_runtime.core.mailbox import Mailbox
from elastrain_runtime.core.vectors import Spec, Vector, Vectors

Arrival = Callable[[float | None], dict[int, list[Vector]]]
"""Waits until a deadline at most, and returns what was received, by rank. Raises TurnFailed."""


@dataclass(frozen=True)
class Turn:
    """One worker's place in one attempt at a step."""

    mailbox: Mailbox
    worker_ids: Sequence[int]
    """By rank."""
    rank: int
    number: int
    vectors: Vectors

    @property
    def workers(self) -> int:
        return len(self.worker_ids)

    @property
    def others(self) -> list[int]:
        """The chief is served first, so that it can tell a worker that is stuck from one that waits."""
        return [rank for rank in range(self.workers) if rank != self.rank]


class Collective(Protocol):
    def start(
        self, turn: Turn, sends: Mapping[int, Sequence[Vector]], receives: Mapping[int, Sequence[Spec]]
    ) -> Arrival:
        """By rank. Two workers must start their transfers in the same order, and wait in that order too."""


class Sockets:
    """Through host memory. Between machines the links are encrypted."""

    def start(
        self, turn: Turn, sends: Mapping[int, Sequence[Vector]], receives: Mapping[int, Sequence[Spec]]
    ) -> Arrival:
        for rank, vectors in sends.items():
            header = {"kind": "vectors", "turn": turn.number}
            turn.mailbox.send(turn.worker_ids[rank], header, turn.vectors.to_host(vectors))

        def received_from(rank: int, deadline: float | None) -> list[Vector]:
            _, arrays = turn.mailbox.take(turn.worker_ids[rank], "vectors", turn.number, deadline)
            return list(map(turn.vectors.from_host, arrays, receives[rank]))

        return lambda deadline: {rank: received_from(rank, deadline) for rank in receives}
