"""Where newcomers wait for the chief to reach the end of a step."""

import contextlib
import hmac
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from elastrain.rpc.wire import join_address
from elastrain.training.channel import Channel, proof
from elastrain.training.engine import LinkError
from elastrain.training.preparation import Prepared, mismatch

_HELLO_BYTES = 64 * 1024


def silence_seconds() -> float:
    """How long a worker may be silent before the others go on without it."""
    return float(os.getenv("ELASTRAIN_SILENCE_SECONDS", "30"))


@dataclass
class Member:
    worker_id: int
    channel: Channel
    batch_address: str = ""
    """Where it makes batches for the chief, if there is a tail to run."""
    has_same_data: bool = True
    """If not, all its rows come from the chief."""
    arrived_at: float = field(default_factory=time.monotonic)
    leaving_since: float | None = None


class Lobby:
    """Open for one call to `fit`."""

    def __init__(
        self,
        host: str,
        secret: str,
        fit_index: int,
        prepared: Prepared,
        on_arrival: Callable[[], None],
    ) -> None:
        self._secret, self._fit_index, self._prepared = secret, fit_index, prepared
        self._on_arrival = on_arrival
        self._listener = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        self._lock = threading.Lock()
        self._open = True
        self.host = host
        self.address = join_address(host, self._listener.getsockname()[1])
        self.waiting: list[Member] = []
        threading.Thread(target=self._accept, name="lobby", daemon=True).start()

    def take_waiting(self) -> list[Member]:
        with self._lock:
            taken, self.waiting = self.waiting, []
        return taken

    def close(self) -> None:
        with self._lock:
            self._open = False
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # closing alone does not wake `accept`
        self._listener.close()
        for member in self.take_waiting():
            member.channel.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(self._listener.accept()[0], silence_seconds())
                threading.Thread(target=self._greet, args=[channel], daemon=True).start()

    def _greet(self, channel: Channel) -> None:
        with contextlib.suppress(LinkError, KeyError, TypeError):
            hello = channel.receive(_HELLO_BYTES).fields
            is_ours = hmac.compare_digest(hello["proof"], proof(self._secret, hello["worker_id"]))
            if is_ours and hello["fit_index"] == self._fit_index:
                if differing := mismatch(self._prepared.fingerprint, hello["fingerprint"]):
                    channel.send(
                        "decline", reason=f"an added worker differs from the chief in its {differing}"
                    )
                else:
                    self._prepared.shared.warm_up()  # here, so that it is not part of the pause
                    is_same = hello["cut_inputs"] == self._prepared.inputs.digests
                    member = Member(hello["worker_id"], channel, hello["batch_address"], is_same)
                    with self._lock:
                        if self._open:
                            self.waiting = [*self.waiting, member]
                            self._on_arrival()
                            return
        channel.close()
