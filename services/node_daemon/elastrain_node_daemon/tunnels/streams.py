"""Turns a tunnel's messages into what a socket in the job expects, and back. The job can say anything."""

import contextlib
import socket
from collections.abc import Callable, Iterator

from google.protobuf import json_format
from google.protobuf.message import Message

from elastrain.base.errors import ConflictError, NotFoundError
from elastrain.v1.tunnel_service_pb2 import OpenTunnelRequest, OpenTunnelResponse, TunnelOpened
from elastrain_node_daemon.tunnels.entrances import ENDED
from elastrain_runtime.interactive import frames

_CHUNK_BYTES = 1024**2
_NEWS_OF_A_TERMINAL = {"opened", "taken_bytes", "exit_code"}


class PortStream:
    """Plain bytes."""

    def __init__(self, connection: socket.socket, on_input: Callable[[], None] = lambda: None) -> None:
        self._connection, self._on_input = connection, on_input

    def replies(self) -> Iterator[OpenTunnelResponse]:
        yield OpenTunnelResponse(opened=TunnelOpened())
        try:
            while data := self._connection.recv(_CHUNK_BYTES):
                yield OpenTunnelResponse(data=data)
        except OSError as error:
            raise ConflictError(f"The job's end of the connection broke: {error.strerror}.") from None
        yield OpenTunnelResponse(end_of_output=True)

    def take(self, request: OpenTunnelRequest) -> None:
        with contextlib.suppress(OSError):  # `replies` tells of that, after what had come before
            if request.end_of_input:
                self._connection.shutdown(socket.SHUT_WR)
            elif request.data:
                self._on_input()
                self._connection.sendall(request.data)

    def close(self) -> None:
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # which wakes the thread that reads


class TerminalStream(PortStream):
    """The frames of the runtime's `terminal.py`."""

    def __init__(self, connection: socket.socket, start: Message) -> None:
        super().__init__(connection)
        self._send(_as_news(start))

    def replies(self) -> Iterator[OpenTunnelResponse]:
        arrived = bytearray()
        try:
            while data := self._connection.recv(_CHUNK_BYTES):
                arrived += data
                for kind, content in frames.take_frames(arrived):
                    yield (reply := _reply_for(kind, content))
                    if reply.HasField("exit_code"):
                        return
        except (ValueError, TypeError, RecursionError, json_format.ParseError) as error:
            raise ConflictError(f"The terminal in the job failed: {str(error)[:400]}") from None
        except OSError:
            pass
        raise NotFoundError(ENDED)

    def take(self, request: OpenTunnelRequest) -> None:
        if request.data:
            self._send(frames.frame(frames.DATA, request.data))
        elif request.WhichOneof("message") in ("resize", "received_bytes") or request.end_of_input:
            self._send(_as_news(request))

    def _send(self, frame: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(frame)


def _as_news(message: Message) -> bytes:
    return frames.news(**json_format.MessageToDict(message, preserving_proto_field_name=True))


def _reply_for(kind: int, content: bytes | dict[str, object]) -> OpenTunnelResponse:
    if isinstance(content, bytes):
        return (
            OpenTunnelResponse(data=content)
            if kind == frames.DATA
            else OpenTunnelResponse(error_data=content)
        )
    if "refusal" in content:
        raise ConflictError(str(content["refusal"])[:400])
    # A notice is the cluster's to give.
    return json_format.ParseDict(
        {name: content[name] for name in _NEWS_OF_A_TERMINAL & {*content}}, OpenTunnelResponse()
    )
