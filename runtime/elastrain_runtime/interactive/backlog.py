"""A shell's output, kept until someone has it."""

from __future__ import annotations

from collections import deque

WINDOW_BYTES = 4 * 1024**2
SCREEN_BYTES = 64 * 1024
"""How much is shown again to whoever joins a terminal."""


class Backlog:
    """Offsets count from the shell's start, over both of its streams."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[int, bytes]] = deque()
        self._start = self.received = self.end = 0

    @property
    def is_full(self) -> bool:
        return self.end - self.received >= WINDOW_BYTES

    @property
    def start_of_screen(self) -> int:
        return max(min(self.received, self.end - SCREEN_BYTES), self._start)

    def add(self, kind: int, data: bytes) -> None:
        self._chunks.append((kind, data))
        self.end += len(data)

    def acknowledge(self, offset: int) -> None:
        self.received = max(self.received, min(offset, self.end))
        while self._chunks and self._start + len(self._chunks[0][1]) <= self.received - SCREEN_BYTES:
            self._start += len(self._chunks.popleft()[1])

    def since(self, offset: int) -> tuple[int, list[tuple[int, bytes]]]:
        """Where it begins, which is later if a part is gone, and the chunks."""
        offset = min(max(offset, self._start), self.end)
        found, position = [], self._start
        for kind, data in self._chunks:
            if position + len(data) > offset:
                found.append((kind, data[max(offset - position, 0) :]))
            position += len(data)
        return offset, found

    def take_unread(self) -> bytes:
        unread = b"".join(data for _, data in self.since(self.received)[1])
        self.acknowledge(self.end)
        return unread
