"""Samples the devices, and stops a worker that passes its grant, whatever its framework."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from elastrain.base.units import format_size
from elastrain.v1.cluster_pb2 import Device, DeviceSample
from elastrain_node_daemon.devices.meters import Reading, meter_of, nvml_for
from elastrain_node_daemon.sandbox.process_tree import ProcessTree, process_ids_of

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
SAMPLE_SECONDS = 2.0


@dataclass(frozen=True)
class Watched:
    worker_id: int
    device_ids: Collection[str]
    grant_bytes: int
    """0: it is only measured."""
    tree: ProcessTree


def attribute(
    device: Device, reading: Reading, pids_of_worker: Mapping[int, Collection[int]]
) -> DeviceSample:
    """A pid counts for a worker only if it is in that worker's tree, and the worker was given this device.

    So a pid from another namespace, or a stranger's, makes foreign memory and never gets anyone stopped.
    """
    sample = DeviceSample(device_id=device.id, utilization=reading.utilization, lost=reading.lost)
    for worker_id, pids in pids_of_worker.items():
        sizes = [size for pid, size in (reading.bytes_of_process or {}).items() if pid in pids]
        is_known = reading.bytes_of_process is not None and None not in sizes
        sample.workers.add(worker_id=worker_id, used_bytes=sum(filter(None, sizes)) if is_known else None)
    if all(worker.HasField("used_bytes") for worker in sample.workers) and not reading.lost:
        sample.used_bytes = sum(worker.used_bytes for worker in sample.workers)
    if reading.used_bytes is not None:
        if sample.HasField("used_bytes"):
            sample.foreign_bytes = max(reading.used_bytes - sample.used_bytes, 0)
        if device.HasField("memory_bytes"):
            sample.free_bytes = max(
                device.memory_bytes - device.reserved_memory_bytes - reading.used_bytes, 0
            )
    return sample


def is_busy(reading: Reading, pids: Collection[int]) -> bool:
    """In doubt it is, so that no job is flagged wrongly."""
    if reading.busy_pids is not None and any(pid in pids for pid in reading.bytes_of_process or ()):
        return any(pid in pids for pid in reading.busy_pids)
    return reading.utilization != 0


class Watchdog:
    def __init__(self, devices: Sequence[Device], watched: Callable[[], Sequence[Watched]]) -> None:
        self._devices, self._watched = devices, watched
        self._meters = {device.id: meter_of(device) for device in devices}
        self._busy_at: dict[tuple[int, str], float] = {}
        self._looking = threading.Lock()
        self.latest: list[DeviceSample] = []

    def run(self, until: threading.Event) -> None:
        """It needs nothing but this machine, so grants hold while every service is down."""
        with nvml_for(self._devices):
            looked_at = 0.0
            while not until.is_set():
                is_guarding = any(worker.grant_bytes for worker in self._watched())
                if is_guarding or time.monotonic() - looked_at >= SAMPLE_SECONDS:
                    looked_at = time.monotonic()
                    self.look()
                until.wait(WATCH_SECONDS)

    def look(self) -> list[DeviceSample]:
        with self._looking:
            watched = {worker.worker_id: worker for worker in self._watched()}
            living = process_ids_of({worker_id: worker.tree for worker_id, worker in watched.items()})
            now = time.monotonic()
            samples, busy_at = [], {}
            for device in self._devices:
                here = {each: watched[each] for each in living if device.id in watched[each].device_ids}
                pids = {worker_id: set(living[worker_id]) for worker_id in here}
                reading = self._meters[device.id].read(set().union(*pids.values()))
                samples.append(attribute(device, reading, pids))
                for use in samples[-1].workers:
                    key = use.worker_id, device.id
                    busy_at[key] = (
                        now if is_busy(reading, pids[use.worker_id]) else self._busy_at.get(key, now)
                    )
                    use.idle_seconds = now - busy_at[key]
                    if not device.uuid:  # a worker's memory lies on all of its slots together
                        use.used_bytes //= len(here[use.worker_id].device_ids)
                    _enforce(here[use.worker_id], use.used_bytes, device.id)
            self.latest, self._busy_at = samples, busy_at
            return samples


def _enforce(worker: Watched, used_bytes: int, device_id: str) -> None:
    if 0 < worker.grant_bytes < used_bytes:
        used, grant = format_size(used_bytes), format_size(worker.grant_bytes)
        log.warning("Worker %s uses %s of %s, with a grant of %s.", worker.worker_id, used, device_id, grant)
        worker.tree.kill_for_overrun(used_bytes)
