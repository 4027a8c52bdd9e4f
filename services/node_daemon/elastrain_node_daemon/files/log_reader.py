"""Reads a worker's log for sending: without its secrets, and without letting the file fill the disk."""

import contextlib
import ctypes
import json
import math
import os
from collections.abc import Collection
from pathlib import Path

from elastrain.base.job_spec import MIN_SECRET_BYTES

CHUNK_BYTES = 1024**2

_SHORT_BACKLOG_BYTES = 56 * 1024**2
_KEPT_AFTER_SENDING_BYTES = 8 * 1024**2  # the job manager may lose the end in a power cut
_NEARLY_FULL = 0.05
_RESERVE_BYTES = 4 * 1024**2
_KEEP_SIZE, _PUNCH_HOLE_AND_KEEP_SIZE = 1, 3


class LogReader:
    """Output goes to a file, so a job never waits for a reader. What has been sent is freed.

    What has not is dropped only past `backlog_bytes`, or when it is long and the disk is nearly full.
    """

    def __init__(self, path: Path, secrets: Collection[str], backlog_bytes: int = 0) -> None:
        self._path = path
        self._secrets = forms_of(secrets)
        self._backlog_bytes = max(backlog_bytes, _SHORT_BACKLOG_BYTES) if backlog_bytes else math.inf
        self._freed_to = 0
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
            if not is_complete:
                self._reserve_after(file.fileno(), written)
            start = self._first_kept(file.fileno(), offset, written, margin)
            self._free_up_to(file.fileno(), start - margin - _KEPT_AFTER_SENDING_BYTES)
            before = min(start, margin)
            window = os.pread(file.fileno(), before + CHUNK_BYTES + margin, start - before)
        end = len(window) if is_complete else len(window) - _unfinished_secret(window, self._secrets)
        return start, masked(window, self._secrets)[before : min(end, before + CHUNK_BYTES)]

    def _first_kept(self, descriptor: int, offset: int, written: int, margin: int) -> int:
        if offset < written and (data := os.lseek(descriptor, 0, os.SEEK_DATA)):
            offset = max(offset, data + margin)  # a secret may have begun in what was freed
        if written - offset <= _SHORT_BACKLOG_BYTES:
            return offset
        disk = os.fstatvfs(descriptor)
        is_nearly_full = (
            disk.f_bavail < _NEARLY_FULL * disk.f_blocks and disk.f_bavail * disk.f_frsize < written
        )
        return int(max(offset, written - (_SHORT_BACKLOG_BYTES if is_nearly_full else self._backlog_bytes)))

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


def forms_of(secrets: Collection[str]) -> set[bytes]:
    """Each secret and each of its lines: as it is, and as Python and JSON write it inside a string."""
    texts = {text for secret in secrets for text in (secret, *(line.strip() for line in secret.splitlines()))}
    forms = set()
    for text in (text for text in texts if len(text.encode()) >= MIN_SECRET_BYTES):
        quoted = [repr(text), repr(text.encode())[1:], json.dumps(text), json.dumps(text, ensure_ascii=False)]
        forms |= {text, repr(text + '"')[1:-2], *(each[1:-1] for each in quoted)}
    return {form.encode() for form in forms}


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
    longest = 0
    for secret in secrets:
        start = data.find(secret[:1], max(len(data) - len(secret) + 1, 0))
        while start >= 0 and not secret.startswith(data[start:]):
            start = data.find(secret[:1], start + 1)
        longest = max(longest, len(data) - start if start >= 0 else 0)
    return longest
