"""The connection between a chief and one other worker. It carries commands, and all the long waits."""

import hmac
import json
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from elastrain.training.engine import LinkError

_HEADER = struct.Struct("!IQ")


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]
    payload: bytearray


def proof(group_secret: str, worker_id: int) -> str:
    return hmac.new(group_secret.encode(), str(worker_id).encode(), "sha256").hexdigest()


class Channel:
    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout_seconds)
        self._socket = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        text = json.dumps([kind, fields]).encode()
        try:
            with self._sending:
                self._socket.sendall(_HEADER.pack(len(text), len(payload)) + text + payload)
        except OSError as error:
            raise LinkError(str(error)) from None

    def receive(self, max_bytes: int = 2**40) -> Message:
        try:
            text_size, payload_size = _HEADER.unpack(self._read(_HEADER.size))
            if text_size + payload_size > max_bytes:
                raise LinkError("the message is too large")
            kind, fields = json.loads(self._read(text_size))
            return Message(kind, fields, self._read(payload_size))
        except (OSError, ValueError, TypeError) as error:
            raise LinkError(str(error)) from None

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise LinkError("the connection was closed")
            rest = rest[count:]
        return data


def readable(channels: Sequence[Channel], seconds: float) -> list[Channel]:
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(max(seconds, 0) * 1000)}
    return [channel for channel in channels if channel.fileno() in ready]
