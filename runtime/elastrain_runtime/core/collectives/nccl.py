"""NCCL as a collective. Its reductions depend on the hardware and on the ranks, so it only copies bytes."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from typing import Any

from elastrain_runtime.core.collectives.collective import Arrival, Turn
from elastrain_runtime.core.collectives.cuda import (
    NCCL_BYTE,
    Config,
    Cuda,
    CudaError,
    Memory,
    UniqueId,
    memory_of,
)
from elastrain_runtime.core.mailbox import TurnFailed
from elastrain_runtime.core.vectors import Spec, Vector

_SPIN_SECONDS = 0.005
_NAP_SECONDS = 0.0002

Check = Callable[[], None]
"""It is called again and again during a wait, and raises to end it."""


def new_unique_id(cuda: Cuda) -> str:
    cuda.nccl("GetUniqueId", unique := UniqueId())
    return bytes(unique).hex()


class Communicator:
    """No call of it blocks inside NCCL. Raises CudaError, and after any error it must be aborted."""

    def __init__(self, cuda: Cuda, unique_id: str, rank: int, ranks: int) -> None:
        self._cuda, self._handle = cuda, c_void_p()
        cuda.use_on_this_thread()
        unique = UniqueId.from_buffer_copy(bytes.fromhex(unique_id))
        cuda.nccl("CommInitRankConfig", self._handle, ranks, unique, rank, Config.non_blocking())

    def copy(
        self, sends: Sequence[tuple[int, Memory]], receives: Sequence[tuple[int, Memory]], check: Check
    ) -> None:
        """Puts the copies on the stream, each with its peer's rank."""
        cuda = self._cuda
        cuda.use_on_this_thread()
        _poll(lambda: cuda.is_settled(self._handle), check)
        cuda.nccl("GroupStart")
        try:
            for call, copies in ("Send", sends), ("Recv", receives):
                for peer, memory in copies:
                    cuda.nccl(call, *memory, NCCL_BYTE, peer, self._handle, cuda.stream)
        finally:
            cuda.nccl("GroupEnd")

    def wait(self, check: Check) -> None:
        cuda = self._cuda
        cuda.use_on_this_thread()
        _poll(lambda: cuda.is_settled(self._handle) and cuda.driver("StreamQuery", cuda.stream), check)

    def abort(self) -> None:
        """It ends the copies that are under way, whether or not their peers live."""
        handle, self._handle = self._handle, c_void_p()
        with contextlib.suppress(CudaError):
            if handle:
                self._cuda.use_on_this_thread()
                self._cuda.nccl("CommAbort", handle)


class Nccl:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._in_use: list[Any] = []
        """A framework would give their memory to another array as soon as they were dropped."""
        self.failure = ""
        """NCCL's own, as a clause."""

    def start(
        self,
        turn: Turn,
        sends: Mapping[int, Sequence[Vector]],
        receives: Mapping[int, Sequence[Spec]],
        also_check: Check = lambda: None,
    ) -> Arrival:
        received = {rank: list(map(turn.vectors.empty, specs)) for rank, specs in receives.items()}
        listed = [[(rank, v) for rank, some in side.items() for v in some] for side in (sends, received)]
        capsules = turn.vectors.export([vector for side in listed for _, vector in side])
        self._in_use += capsules
        memories = map(memory_of, capsules)
        outgoing, incoming = ([(rank, next(memories)) for rank, _ in side] for side in listed)

        def unless_it_fails(action: Callable[[Check], None], deadline: float | None) -> None:
            def check() -> None:
                also_check()
                turn.mailbox.require_hope(
                    [turn.worker_ids[rank] for rank in {*sends, *receives}], turn.number
                )
                if deadline is not None and time.monotonic() > deadline:
                    raise TurnFailed("NCCL made no progress")

            try:
                action(check)
            except CudaError as error:
                self.failure = str(error)
                raise TurnFailed(self.failure) from None

        def arrival(deadline: float | None) -> dict[int, list[Vector]]:
            unless_it_fails(self._communicator.wait, deadline)
            self._in_use = []
            return received

        unless_it_fails(lambda check: self._communicator.copy(outgoing, incoming, check), None)
        return arrival

    def abort(self) -> None:
        self._communicator.abort()
        self._in_use = []


def _poll(is_done: Callable[[], bool], check: Check) -> None:
    began = time.monotonic()
    while not is_done():
        check()
        time.sleep(0 if time.monotonic() - began < _SPIN_SECONDS else _NAP_SECONDS)
