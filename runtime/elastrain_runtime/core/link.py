"""A connection that carries messages, each a JSON header and some arrays. Any thread can abort its waits."""

import contextlib
import json
import pickle
import select
import socket
import ssl
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from elastrain_runtime.core.errors import LinkLost
from elastrain_runtime.core.host_memory import ALIGNMENT_BYTES, aligned_empty
from elastrain_runtime.core.host_memory import Array as Array

Header = dict[str, Any]

_SIZES = struct.Struct("!IQ")
_JOINED_BYTES = 2**16
"""Arrays up to this size are sent together, since a system call costs more than copying them."""


class Link:
    """One thread may receive while others send.

    Arrays of objects are pickled, so the peer must be trusted.
    """

    def __init__(self, connection: socket.socket, patience_seconds: float | None = None) -> None:
        """A message that is under way and makes no progress for `patience_seconds` loses the link."""
        connection.setblocking(False)
        self._socket, self._patience = connection, patience_seconds
        self._sending = threading.Lock()
        self._in_call = threading.Lock()  # OpenSSL allows one call at a time, in either direction
        # Closed only once no thread can be waiting on its number, which the system would use again.
        weakref.finalize(self, connection.close)

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def send(self, header: Header, arrays: Sequence[Array | bytes] = ()) -> None:
        """Bytes arrive as an array of uint8."""
        described = [_described(each) for each in arrays]
        text = json.dumps([header, [description for description, _ in described]]).encode()
        size = sum(_padded(len(content)) for _, content in described)
        joined = bytearray(_SIZES.pack(len(text), size) + text)
        with self._sending:
            for _, content in described:
                if len(content) > _JOINED_BYTES:
                    self._write(memoryview(joined))
                    self._write(content)
                    joined = bytearray()
                else:
                    joined += content
                joined += bytes(_padded(len(content)) - len(content))
            self._write(memoryview(joined))

    def receive(self, seconds: float | None = None) -> tuple[Header, list[Array]]:
        """The link is lost if no message begins within `seconds`."""
        sizes = bytearray(_SIZES.size)
        self._read(memoryview(sizes), seconds)
        text_size, size = _SIZES.unpack(sizes)
        text, block = bytearray(text_size), aligned_empty(size, np.uint8)
        self._read(memoryview(text), self._patience)
        self._read(block.data, self._patience)
        header, descriptions = json.loads(text)
        arrays, offset = [], 0
        for kind, shape, length in descriptions:
            content = block[offset : offset + length]
            arrays.append(pickle.loads(content.data) if kind is None else content.view(kind).reshape(shape))
            offset += _padded(length)
        return header, arrays

    def close(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _write(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._when_ready(self._socket.send, rest, select.POLLOUT, self._patience) :]

    def _read(self, rest: memoryview, seconds: float | None) -> None:
        while rest:
            rest = rest[self._when_ready(self._socket.recv_into, rest, select.POLLIN, seconds) :]

    def _when_ready(
        self, call: Callable[[memoryview], int], memory: memoryview, event: int, seconds: float | None
    ) -> int:
        while True:
            try:
                with self._in_call:
                    count = call(memory)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                poller = select.poll()
                poller.register(self._socket, event)
                if poller.poll(None if seconds is None else seconds * 1000):
                    continue
                why = f"nothing moved for {seconds:g} s"
            except OSError as error:
                why = str(error)
            else:
                if count:
                    return count
                why = "the connection was closed"
            self.close()
            raise LinkLost(why)


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _described(item: Array | bytes) -> tuple[list[Any], memoryview]:
    array = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.asarray(item)
    if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1:
        return [array.dtype.str, array.shape, array.nbytes], bytes_of(array)
    content = memoryview(pickle.dumps(array, pickle.HIGHEST_PROTOCOL))  # text, or a type such as bfloat16
    return [None, None, len(content)], content


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT_BYTES
