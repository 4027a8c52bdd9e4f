"""One connection into a job, through the job manager."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any, Self, cast

from elastrain.base.errors import ElastrainError
from elastrain.base.rpc.connection import Connection, Replies
from elastrain.v1 import tunnel_service_pb2 as pb
from elastrain.v1.tunnel_service_pb2_grpc import TunnelServiceStub

CHUNK_BYTES = 256 * 1024

_CHUNKS_AHEAD = 4
_FAREWELL_SECONDS = 5.0


class Tunnel:
    """One thread reads `replies`. Any may send, or close it."""

    def __init__(self, connection: Connection, start: pb.TunnelStart) -> None:
        self._outgoing: queue.SimpleQueue[pb.OpenTunnelRequest | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_CHUNKS_AHEAD)
        self._is_closed = False
        self.send(start=start)
        self.replies = cast(Replies, TunnelServiceStub(connection.channel).OpenTunnel(self._requests()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _requests(self) -> Iterator[pb.OpenTunnelRequest]:
        while (request := self._outgoing.get()) is not None:
            yield request
            if request.data:
                self._room.release()

    def send(self, **fields: Any) -> None:
        """It never waits."""
        self._outgoing.put(pb.OpenTunnelRequest(**fields))

    def send_at_its_pace(self, data: bytes) -> bool:
        """False once it is closed."""
        self._room.acquire()
        self.send(data=data)
        return not self._is_closed

    def end_requests(self) -> None:
        """The replies then end, once all that was sent has got through."""
        self._outgoing.put(None)

    def finish(self) -> None:
        """Waits for that, but not for long."""
        giving_up = threading.Timer(_FAREWELL_SECONDS, self.close)
        giving_up.daemon = True
        giving_up.start()
        self.end_requests()
        with contextlib.suppress(ElastrainError):
            list(self.replies)
        giving_up.cancel()

    def close(self) -> None:
        self._is_closed = True
        self.replies.cancel()
        self._outgoing.put(None)
        self._room.release()
