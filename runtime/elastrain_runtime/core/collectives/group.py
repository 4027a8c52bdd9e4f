"""The chief's record of whether its workers can use NCCL."""

import contextlib
from collections.abc import Sequence

from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer, obstacle_to_nccl
from elastrain_runtime.core.collectives.collective import Turn
from elastrain_runtime.core.collectives.cuda import CudaError
from elastrain_runtime.core.errors import say
from elastrain_runtime.core.link import Header
from elastrain_runtime.core.mailbox import CHIEF

_MOST_FAILURES = 3
"""Of turns in a row that used NCCL. A peer's death looks no different from NCCL's own trouble."""


class GroupCollective:
    def __init__(self, own: Collectives) -> None:
        self.own = own
        self._group = self._failures = 0
        self._worker_ids: Sequence[int] = ()
        self._built: set[int] = set()
        self._broken = self._said = ""

    @property
    def is_nccl(self) -> bool:
        return bool(self._worker_ids) and len(self._built) == len(self._worker_ids) and not self._broken

    def form(self, turn: Turn, offers: Sequence[NcclOffer]) -> None:
        """After each regrouping. `offers` are the members'."""
        if turn.worker_ids == self._worker_ids:
            return
        self.dissolve()
        if turn.workers == 1 or not turn.vectors.is_on_a_device:
            return
        if why_not := self._broken or obstacle_to_nccl([self.own.offer, *offers]):
            return self._say(why_not)
        try:
            unique_id = self.own.new_unique_id()
        except CudaError as error:
            return self._give_up_nccl(str(error))
        self._group, self._worker_ids = turn.number, turn.worker_ids
        for member in turn.worker_ids[1:]:
            turn.mailbox.send(member, {"kind": "build communicator", "turn": turn.number, "id": unique_id})
        return self.own.build(turn, unique_id, lambda notice: self.note(CHIEF, notice))

    def note(self, worker_id: int, notice: Header) -> None:
        """From any thread."""
        if notice["group"] == self._group and notice["why_not"]:
            self._say(notice["why_not"])
        elif notice["group"] == self._group:
            self._built.add(worker_id)

    def note_success(self) -> None:
        self._failures *= not self.is_nccl

    def note_failure(self, why: str) -> None:
        self._failures += self.is_nccl
        if self._failures >= _MOST_FAILURES:
            self._give_up_nccl(f"it failed {self._failures} times in a row: {self.own.failure or why}")
        self.dissolve()

    def dissolve(self) -> None:
        self._group, self._worker_ids, self._built = 0, (), set()
        self.own.abort()

    def _give_up_nccl(self, why: str) -> None:
        self._broken = why
        self._say(why)

    def _say(self, why_not: str) -> None:
        if why_not != self._said:
            self._said = why_not
            with contextlib.suppress(OSError):
                say(f"gradients travel through host memory, and not by NCCL, because {why_not}.")
