"""Memory that processes outside the cluster hold. What one of them held a moment ago, it may take again."""

from collections import defaultdict

MEMORY_SECONDS = 30.0


class ForeignMemory:
    def __init__(self) -> None:
        self._now: dict[str, int] = {}
        self._earlier: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)

    def note(self, device_id: str, size_bytes: int, now: float) -> None:
        before, self._now[device_id] = self._now.get(device_id, 0), size_bytes
        recent = [each for each in self._earlier[device_id] if now - each[0] < MEMORY_SECONDS]
        self._earlier[device_id] = [*recent, (now, before)] if before > size_bytes else recent

    def bytes_on(self, device_id: str, now: float) -> int:
        recent = [size for until, size in self._earlier.get(device_id, []) if now - until < MEMORY_SECONDS]
        return max([self._now.get(device_id, 0), *recent])
