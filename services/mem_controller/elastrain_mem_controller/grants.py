"""The controller's two answers: what a device can offer, and what a job's worker needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import MemoryUse

_MIB = 1024**2
# The allocator grows in regions that it cannot merge, so it fails well before its cap is all in use.
_HEADROOM_FACTOR = 1.4
_HEADROOM_BYTES = 64 * _MIB
_LEAST_STEP_UP = 1.05


@dataclass(frozen=True)
class Overheads:
    """What a process takes outside its allocator."""

    gpu_bytes: int = 1280 * _MIB
    """The CUDA context and its libraries' kernels."""
    slot_bytes: int = 336 * _MIB
    """Python, with TensorFlow and Keras loaded."""

    def of(self, device: Device) -> int:
        return self.gpu_bytes if device.uuid else self.slot_bytes


def offered_bytes(device: Device, foreign_bytes: int = 0) -> int | None:
    """All that neither the driver nor a stranger holds, or None for a device of unknown size."""
    if not device.HasField("memory_bytes"):
        return None
    return max(device.memory_bytes - device.reserved_memory_bytes - foreign_bytes, 0)


def learnt_need(use: MemoryUse, offers: Iterable[int]) -> int:
    """The cap for a job with `gpu_memory: auto`. 0 while nothing is known, so that it starts with room."""
    need = round(use.peak_bytes * _HEADROOM_FACTOR) + _HEADROOM_BYTES if use.peak_bytes else 0
    need = max(need, 2 * use.ran_out_at_bytes)
    limit = use.largest_device_bytes
    best_offer = max((offer for offer in offers if not limit or offer <= limit), default=need)
    least = round(use.ran_out_at_bytes * _LEAST_STEP_UP)
    if need > best_offer:  # headroom is no reason to wait for a device that does not exist
        return max(best_offer, least) if least else 0
    return min(-(-need // _MIB) * _MIB, best_offer)
