"""The devices that this machine offers: its GPUs through NVML, or CPU slots."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pynvml

from elastrain.v1.cluster_pb2 import Device
from elastrain_node_daemon.devices.capacity import core_count, memory_bytes

T = TypeVar("T")

SLOT_TYPE = "CPU"


@dataclass
class Inventory:
    devices: list[Device] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def find_devices(
    node: str, slots: int | None, fallback_slots: int | None, slot_memory_bytes: int | None
) -> Inventory:
    """`slots` CPU slots if given, or else the GPUs, or else `fallback_slots` or one slot for each core."""
    inventory = Inventory()
    if slots is None:
        inventory = find_gpus(node, os.getenv("CUDA_VISIBLE_DEVICES"))
        if inventory.devices:
            return inventory
        slots = fallback_slots or core_count()
    for index in range(slots):
        memory = slot_memory_bytes or memory_bytes() // slots
        inventory.devices.append(Device(id=f"{node}/slot{index}", type=SLOT_TYPE, memory_bytes=memory))
    return inventory


def find_gpus(node: str, mask: str | None) -> Inventory:
    inventory = Inventory()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        inventory.remarks.append(f'No GPU is used: NVML says "{error}".')
        return inventory
    try:
        for index in range(known(pynvml.nvmlDeviceGetCount) or 0):
            handle = known(pynvml.nvmlDeviceGetHandleByIndex, index)
            uuid = known(pynvml.nvmlDeviceGetUUID, handle) if handle else None
            if uuid is None:
                inventory.remarks.append(f"GPU {index} is left out: NVML does not give its UUID.")
            elif mask is not None and not _is_visible(index, uuid, mask.split(",")):
                continue
            elif (known(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                inventory.remarks.append(
                    f"GPU {index} is left out: it is in MIG mode, which is not supported."
                )
            else:
                inventory.devices.append(_describe(f"{node}/gpu{index}", uuid, handle))
    finally:
        known(pynvml.nvmlShutdown)
    return inventory


def _describe(device_id: str, uuid: str, handle: Any) -> Device:
    device = Device(id=device_id, uuid=uuid, type=known(pynvml.nvmlDeviceGetName, handle) or "unknown GPU")
    if memory := known(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        device.memory_bytes, device.reserved_memory_bytes = memory.total, memory.reserved
    elif memory := known(pynvml.nvmlDeviceGetMemoryInfo, handle):
        device.memory_bytes = memory.total
    return device


def _is_visible(index: int, uuid: str, mask: Sequence[str]) -> bool:
    """A number is read as nvidia-smi counts. As in CUDA, a mask ends at its first invalid entry."""
    for entry in map(str.strip, mask):
        if not (entry.isdecimal() or entry.startswith("GPU-")):
            break
        if entry == str(index) or uuid.startswith(entry):
            return True
    return False


def known(call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None
