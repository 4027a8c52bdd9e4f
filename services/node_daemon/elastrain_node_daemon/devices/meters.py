"""What is on a device right now: from NVML for a card, and from /proc for a CPU slot."""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pynvml

from elastrain.v1.cluster_pb2 import Device
from elastrain_node_daemon.devices.discovery import known

_BUSY_SHARE_OF_A_CORE = 0.05


@dataclass(frozen=True)
class Reading:
    """None stands for what the driver does not say."""

    used_bytes: int | None = None
    """By all processes, and not by the driver."""
    bytes_of_process: dict[int, int | None] | None = None
    utilization: float | None = None
    busy_pids: Collection[int] | None = None
    lost: bool = False


@dataclass
class CardMeter:
    device: Device
    _last_use_microseconds: int = 0

    def read(self, pids: Collection[int]) -> Reading:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self.device.uuid)
            used = self._used_bytes(handle)
        except pynvml.NVMLError as error:
            return Reading(lost=error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND))
        processes = known(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        rates = known(pynvml.nvmlDeviceGetUtilizationRates, handle)
        uses = known(pynvml.nvmlDeviceGetProcessUtilization, handle, self._last_use_microseconds)
        self._last_use_microseconds = max(
            [self._last_use_microseconds, *(use.timeStamp for use in uses or [])]
        )
        return Reading(
            used,
            None if processes is None else {each.pid: each.usedGpuMemory for each in processes},
            rates.gpu / 100 if rates else None,
            None if uses is None else {use.pid for use in uses if use.smUtil},
        )

    def _used_bytes(self, handle: object) -> int | None:
        if memory := known(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
            return int(memory.used)
        try:  # version 1 counts what the driver reserves as used
            return max(
                int(pynvml.nvmlDeviceGetMemoryInfo(handle).used) - self.device.reserved_memory_bytes, 0
            )
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None


@dataclass
class SlotMeter:
    """A slot holds only this cluster's workers. Their memory is what no file backs."""

    _cpu_seconds: dict[int, float] = field(default_factory=dict)
    _read_at: float = 0.0

    def read(self, pids: Collection[int]) -> Reading:
        sizes: dict[int, int] = {}
        cpu_seconds: dict[int, float] = {}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                memory, cpu_seconds[pid] = process.memory_info(), sum(process.cpu_times()[:4])
                sizes[pid] = memory.rss - memory.shared
        large = [pid for pid, size in sizes.items() if size > 16 * 1024**2]
        for pid in large if len(large) > 1 else []:  # forks share pages, and would each count them all
            sizes[pid] = _proportional_bytes(pid) or sizes[pid]
        seconds = time.monotonic() - self._read_at
        cores = {
            pid: (total - self._cpu_seconds.get(pid, 0.0)) / seconds for pid, total in cpu_seconds.items()
        }
        self._cpu_seconds, self._read_at = cpu_seconds, time.monotonic()
        busy = {pid for pid, share in cores.items() if share > _BUSY_SHARE_OF_A_CORE}
        return Reading(sum(sizes.values()), dict(sizes), min(max(sum(cores.values()), 0.0), 1.0), busy)


def _proportional_bytes(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss_Anon:"):
                return int(line.split()[1]) * 1024
    return None


def meter_of(device: Device) -> CardMeter | SlotMeter:
    return CardMeter(device) if device.uuid else SlotMeter()


@contextlib.contextmanager
def nvml_for(devices: Collection[Device]) -> Iterator[None]:
    has_cards = any(device.uuid for device in devices)
    if has_cards:
        known(pynvml.nvmlInit)
    try:
        yield
    finally:
        if has_cards:
            known(pynvml.nvmlShutdown)
