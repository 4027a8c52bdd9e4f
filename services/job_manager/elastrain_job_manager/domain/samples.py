"""The latest sample of each device. Samples are not stored: the next one is seconds away."""

import time
from collections.abc import Sequence

from elastrain.v1.cluster_pb2 import DeviceSample, WorkerSample

_NOTABLE_BYTES = 64 * 1024**2
_ANNOUNCE_SECONDS = 30.0


class Samples:
    def __init__(self) -> None:
        self._latest: dict[str, DeviceSample] = {}
        self._announced: dict[str, tuple[float, Sequence[DeviceSample]]] = {}

    def of_device(self, device_id: str) -> DeviceSample | None:
        return self._latest.get(device_id)

    def of_worker(self, worker_id: int, device_id: str) -> WorkerSample | None:
        sample = self._latest.get(device_id, DeviceSample())
        return next((each for each in sample.workers if each.worker_id == worker_id), None)

    def record(self, node: str, samples: Sequence[DeviceSample]) -> bool:
        """True if they are worth an event."""
        self._latest.update((sample.device_id, sample) for sample in samples)
        announced_at, announced = self._announced.get(node, (0.0, []))
        is_in_use = any(sample.workers or sample.foreign_bytes for sample in samples)
        if _differ(announced, samples) or (is_in_use and time.monotonic() - announced_at > _ANNOUNCE_SECONDS):
            self._announced[node] = time.monotonic(), samples
            return True
        return False


def _differ(before: Sequence[DeviceSample], now: Sequence[DeviceSample]) -> bool:
    return len(before) != len(now) or any(
        one.lost != other.lost
        or len(one.workers) != len(other.workers)
        or abs(one.foreign_bytes - other.foreign_bytes) > _NOTABLE_BYTES
        for one, other in zip(before, now, strict=True)
    )
