"""Which collective a group of workers uses.

A new group trains over sockets at once, and builds its NCCL communicator meanwhile. It switches once every
rank has built it and has copied a trial through it. The bits are the same either way.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from elastrain_runtime.core.collectives.collective import Collective, Sockets, Turn
from elastrain_runtime.core.collectives.cuda import Cuda, CudaError
from elastrain_runtime.core.collectives.nccl import Communicator, Nccl, new_unique_id
from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.core.link import Header
from elastrain_runtime.core.mailbox import TurnFailed

_BUILD_SECONDS = 120.0
_TRIAL_LENGTH = 2**16 + 1


@dataclass(frozen=True)
class NcclOffer:
    """What a worker's node says about NCCL."""

    library: str = ""
    """It has passed the node's self-test. Empty: there is none."""
    why_not: str = ""
    """As a clause."""
    host: str = ""
    trusts_network: bool = False


def obstacle_to_nccl(offers: Sequence[NcclOffer]) -> str:
    """As a clause."""
    for offer in offers:
        if not offer.library:
            return offer.why_not or f"the node at {offer.host} offers none"
    if len({offer.host for offer in offers}) > 1 and not all(offer.trusts_network for offer in offers):
        return "it does not encrypt, and not all of their nodes have --trusted-network"
    return ""


class Collectives:
    """One worker's."""

    def __init__(self, offer: NcclOffer, load: Callable[[str], Cuda] = Cuda) -> None:
        self.offer, self._load = offer, load
        self._cuda: Cuda | None = None
        self._nccl: Nccl | None = None
        self._is_unwanted = threading.Event()
        self._builder: threading.Thread | None = None

    @property
    def failure(self) -> str:
        return self._nccl.failure if self._nccl else ""

    def chosen(self, is_nccl: bool) -> Collective:
        if not is_nccl:
            return Sockets()
        if self._nccl is None:
            raise TurnFailed("its communicator is gone")
        return self._nccl

    def new_unique_id(self) -> str:
        """Raises CudaError."""
        return new_unique_id(self._loaded())

    def build(self, turn: Turn, unique_id: str, on_end: Callable[[Header], None]) -> None:
        """In the background. `on_end` gets a notice, whose `why_not` is empty if the communicator works."""
        self.abort()
        self._is_unwanted = is_unwanted = threading.Event()

        def work() -> None:
            why_not = ""
            try:
                self._nccl = self._built(turn, unique_id, is_unwanted)
            except Exception as error:
                why_not = str(error) if isinstance(error, CudaError | TurnFailed) else cause_of(error)
            if not is_unwanted.is_set():
                on_end({"kind": "communicator", "group": turn.number, "why_not": why_not})

        self._builder = threading.Thread(target=work, name="communicator", daemon=True)
        self._builder.start()

    def abort(self) -> None:
        self._is_unwanted.set()
        if self._builder:
            self._builder.join()
        if self._nccl:
            self._nccl.abort()
        self._builder = self._nccl = None

    def _loaded(self) -> Cuda:
        if not self.offer.trusts_network:  # NCCL's own sockets ask for no secret
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        self._cuda = self._cuda or self._load(self.offer.library)
        return self._cuda

    def _built(self, turn: Turn, unique_id: str, is_unwanted: threading.Event) -> Nccl:
        deadline = time.monotonic() + _BUILD_SECONDS

        def check() -> None:
            if is_unwanted.is_set() or time.monotonic() > deadline:
                raise CudaError(f"its communicator was not built within {_BUILD_SECONDS:g} s")

        communicator = Communicator(self._loaded(), unique_id, turn.rank, turn.workers)
        nccl = Nccl(communicator)
        try:
            communicator.wait(check)
            _try_out(nccl, turn, check)
        except BaseException:
            nccl.abort()
            raise
        return nccl


def _try_out(nccl: Nccl, turn: Turn, check: Callable[[], None]) -> None:
    """Between every two ranks, with the framework's own arrays. It also opens their connections."""

    def pattern(sender: int, receiver: int) -> np.ndarray:
        return np.random.default_rng([sender, receiver]).random(_TRIAL_LENGTH, np.float32)

    vectors, spec = turn.vectors, (_TRIAL_LENGTH, "float32")
    sends = {rank: [vectors.from_host(pattern(turn.rank, rank), spec)] for rank in turn.others}
    for rank, arrived in nccl.start(turn, sends, dict.fromkeys(sends, (spec,)), check)(None).items():
        if vectors.to_host(arrived)[0].tobytes() != pattern(rank, turn.rank).tobytes():
            raise CudaError("it changed the bytes of a trial")
