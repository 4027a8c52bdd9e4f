"""Reads a worker's log for sending: without its secrets, and without letting the file fill the disk."""

import contextlib
import ctypes
import os
from collections.abc import Collection
from pathlib import Path

CHUNK_BYTES = 1024**2
MIN_SECRET_BYTES = 4

_HEAD_BYTES = 8 * 1024**2
_BACKLOG_BYTES = 56 * 1024**2
_RESERVE_BYTES = 4 * 1024**2
_KEEP_SIZE, _PUNCH_HOLE_AND_KEEP_SIZE = 1, 3


class LogReader:
    """Output goes to a file, so a job never waits for a reader. One that falls far behind skips ahead."""

    def __init__(self, path: Path, secrets: Collection[str]) -> None:
        self._path = path
        self._secrets = [secret.encode() for secret in secrets if len(secret.encode()) >= MIN_SECRET_BYTES]
        self._freed_to = _HEAD_BYTES + CHUNK_BYTES  # a secret can straddle the end of the head
        self._reserved_to = 0

    def read(self, offset: int, *, is_complete: bool) -> tuple[int, bytes]:
        """The next chunk, and where it begins: at `offset`, unless that part has been dropped."""
        margin = max(map(len, self._secrets), default=0)
        try:
            file = self._path.open("r+b")
        except FileNotFoundError:
            return offset, b""
        with file:
            written = os.fstat(file.fileno()).st_size
            oldest = written - _BACKLOG_BYTES
            if not is_complete:
                self._reserve_after(file.fileno(), written)
            self._free_up_to(file.fileno(), oldest - margin)
            start = offset if offset < _HEAD_BYTES else max(offset, oldest)
            size = min(CHUNK_BYTES, _HEAD_BYTES - start) if start < _HEAD_BYTES else CHUNK_BYTES
            before = min(start, margin)
            window = os.pread(file.fileno(), before + size + margin, start - before)
        end = len(window) if is_complete else len(window) - _unfinished_secret(window, self._secrets)
        return start, masked(window, self._secrets)[before : min(end, before + size)]

    def _reserve_after(self, descriptor: int, end: int) -> None:
        """So that output is not lost as soon as the disk has filled up."""
        is_due = self._reserved_to - end < _RESERVE_BYTES / 2
        if is_due and _fallocate(descriptor, _KEEP_SIZE, end, _RESERVE_BYTES):
            self._reserved_to = end + _RESERVE_BYTES

    def _free_up_to(self, descriptor: int, end: int) -> None:
        """Where the file system cannot make holes, the file just grows."""
        if end - self._freed_to > CHUNK_BYTES:
            end -= end % CHUNK_BYTES
            _fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, self._freed_to, end - self._freed_to)
            self._freed_to = end


def _fallocate(descriptor: int, mode: int, start: int, length: int) -> bool:
    with contextlib.suppress(AttributeError):
        return not ctypes.CDLL(None).fallocate(descriptor, mode, *map(ctypes.c_int64, (start, length)))
    return False


def masked(data: bytes, secrets: Collection[bytes]) -> bytes:
    """Of the same length, so that offsets hold."""
    hidden = bytearray(data)
    for secret in secrets:
        found = data.find(secret)
        while found >= 0:
            hidden[found : found + len(secret)] = b"*" * len(secret)
            found = data.find(secret, found + 1)
    return bytes(hidden)


def _unfinished_secret(data: bytes, secrets: Collection[bytes]) -> int:
    """How many bytes at the end could turn out to begin a secret."""
    sizes = (size for secret in secrets for size in range(1, len(secret)) if data.endswith(secret[:size]))
    return max(sizes, default=0)
