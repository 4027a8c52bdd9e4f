"""What the node daemon and `terminal.py` say to each other: a kind, a length, and bytes or JSON."""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

AWAIT_FLAG = "--await="
SHELL_SOCKET, NOTEBOOK_SOCKET, ACTIVITY_FILE = "shell.sock", "notebook.sock", "active"
"""In the worker's folder."""

# No UTF-8 text has these bytes, so the complaint of a program that failed to start is told from a frame.
DATA, ERROR_DATA, NEWS = 0xF8, 0xF9, 0xFA
MAX_BYTES = 2 * 1024**2

_HEAD = struct.Struct("!BI")


def frame(kind: int, data: bytes) -> bytes:
    return _HEAD.pack(kind, len(data)) + data


def news(**fields: object) -> bytes:
    """Its fields are named as in tunnel_service.proto."""
    return frame(NEWS, json.dumps(fields).encode())


def take_frames(arrived: bytearray) -> list[tuple[int, Any]]:
    """Removes the whole ones. Raises ValueError for anything that is no frame."""
    found: list[tuple[int, Any]] = []
    while len(arrived) >= _HEAD.size:
        kind, size = _HEAD.unpack_from(arrived)
        if kind not in (DATA, ERROR_DATA, NEWS) or size > MAX_BYTES:
            raise ValueError(arrived[-400:].decode(errors="replace").strip())
        if len(arrived) < _HEAD.size + size:
            break
        data = bytes(arrived[_HEAD.size : _HEAD.size + size])
        del arrived[: _HEAD.size + size]
        found.append((kind, json.loads(data) if kind == NEWS else data))
    return found
