"""The controller's two answers. Every grant is a whole device."""

from elastrain.v1.cluster_pb2 import Device


def offered_bytes(device: Device) -> int | None:
    """All that the driver does not keep for itself, or None for a device of unknown size."""
    if not device.HasField("memory_bytes"):
        return None
    return max(device.memory_bytes - device.reserved_memory_bytes, 0)


def needed_bytes(requested_bytes: int) -> int:
    """A worker has its device to itself, so nothing is added for neighbours."""
    return max(requested_bytes, 0)
