"""Which node a worker should go to so that the least of the cluster's devices is left unusable.

Device memory is wasted in two ways: as a gap on a card that no job fits, and on a node that has run out of
CPUs or host memory. The second is judged by what the jobs in the snapshot ask for. All nodes are scored at
once, as arrays, since with shares hardly two of them are alike.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Device, Job

Floats = NDArray[np.float64]

# Costs are in devices. The first four are ranks: each outweighs all that follows it.
_WORKER_ELSEWHERE = 10_000.0
_NOT_READY = 1000.0
_NO_SHARE = 100.0
_BREAKS_A_CARD = 10.0
_SPARE_DEVICE = 0.02  # breaks ties towards full nodes, which leaves whole ones to large jobs


class Spare(NamedTuple):
    """What a plan leaves of a node."""

    cpus: float
    memory_bytes: float
    empty: Collection[str]
    holes: Mapping[str, int]
    """The largest share that each device with room can grant."""


class Packer:
    def __init__(
        self, devices: Mapping[str, Sequence[Device]], occupancy: Occupancy, spare: Callable[[str], Spare]
    ) -> None:
        self._devices, self._spare = devices, spare
        self._names = list(devices)
        self._index = {name: n for n, name in enumerate(devices)}
        self._stale = set(devices)
        self._unstranded: set[int] = set()
        every = [device for each in devices.values() for device in each]
        counts = [len(each) for each in devices.values()]
        self._first = list(accumulate(counts, initial=0))
        self._node = np.repeat(np.arange(len(counts)), counts)
        self._types = np.array([device.type for device in every], dtype=str)
        self._of_types: dict[frozenset[str], NDArray[np.bool_]] = {}
        self._room: dict[str, list[float]] = {device.type: [] for device in every}
        """By type, rising: the largest need that each device can take."""
        self._counted = [0.0] * len(every)
        """What each device stands in that list with. 0: it is not there."""
        self._size = np.array([device.size_bytes for device in every], dtype=float)
        self._overhead = np.array([device.overhead_bytes for device in every], dtype=float)
        self._is_idle_now = np.array([device.id not in occupancy.tenants for device in every], dtype=bool)
        self._hole_now = np.array([occupancy.hole(device) for device in every], dtype=float)
        self._hole, self._most = np.zeros((2, len(every)))
        """The largest share that a device can grant, and the largest need: any, if it is empty."""
        self._cpus, self._memory, self._free, self._stranded = np.zeros((4, len(counts)))

        size = float(np.median(self._size)) if every else 1.0
        jobs = [job for job in occupancy.jobs.values() if job.gpus]
        taken = np.array([job.gpus * (min(job.needed_bytes / size, 1) if job.shares else 1) for job in jobs])
        self._lacks_cpus = _shortfall(np.array([job.cpus for job in jobs]), taken)
        self._lacks_memory = _shortfall(np.array([job.memory_bytes for job in jobs]), taken)

    def ranked(self, job: Job, workers: int, types: Collection[str]) -> Iterator[str]:
        """Nodes that may have room: those for the most of the workers first, and of these the cheapest."""
        self._refresh()
        self._restrand()
        hosts = np.floor(self._cpus / job.cpus)
        if job.memory_bytes:
            hosts = np.minimum(hosts, np.floor(self._memory / job.memory_bytes))
        if job.gpus:
            nodes, portion, cost = self._on_devices(job, types)
            hosts = np.minimum(hosts, np.bincount(nodes, minlength=len(hosts)) // job.gpus)
        else:
            nodes, portion, cost = np.arange(len(hosts)), np.zeros(len(hosts)), np.zeros(len(hosts))
        hosts = np.maximum(np.minimum(hosts, workers), 0)
        if hosts.sum() < workers:
            return
        count = hosts[nodes]
        free = np.maximum(self._free[nodes] - count * job.gpus * portion, 0)
        cpus, memory = self._cpus[nodes] - count * job.cpus, self._memory[nodes] - count * job.memory_bytes
        cost += self._strand(free, cpus, memory) - self._stranded[nodes]
        cost += _SPARE_DEVICE * free * bool(job.gpus) + _WORKER_ELSEWHERE * (workers - count)
        cost[count == 0] = np.inf
        while cost[best := cost.argmin()] < np.inf:
            yield self._names[nodes[best]]
            cost[nodes == nodes[best]] = np.inf

    def devices_for(self, job: Job, types: Collection[str]) -> int:
        """How many have the memory. On a full cluster, most searches end at this quick count."""
        self._refresh()
        count = 0
        for name in types:
            if room := self._room.get(name):
                count += len(room) - bisect_left(room, job.needed_bytes)
        return count

    def touch(self, node: str) -> None:
        """The plan has changed on it."""
        self._stale.add(node)

    def _of_type(self, *types: str) -> NDArray[np.bool_]:
        if (key := frozenset(types)) not in self._of_types:
            self._of_types[key] = np.isin(self._types, types)
        return self._of_types[key]

    def _on_devices(self, job: Job, types: Collection[str]) -> tuple[NDArray[np.intp], Floats, Floats]:
        """For each device that has room: its node, the part of it that a worker would take, and a cost."""
        usable = np.flatnonzero(
            (self._most >= (job.needed_bytes if job.shares else math.inf)) & self._of_type(*types)
        )
        share, size = job.needed_bytes + self._overhead[usable], self._size[usable]
        can_share = (share <= self._hole[usable]) & job.shares
        is_ready = self._is_idle_now[usable] | (can_share & (share <= self._hole_now[usable]))
        gap = (self._hole[usable] - share) / size + _BREAKS_A_CARD * np.isinf(self._most[usable])
        cost = _NOT_READY * ~is_ready + np.where(can_share, gap, _NO_SHARE)
        return self._node[usable], np.where(can_share, share / size, 1), cost

    def _refresh(self) -> None:
        while self._stale:
            name = self._stale.pop()
            n, spare, free = self._index[name], self._spare(name), 0.0
            for at, device in enumerate(self._devices[name], self._first[n]):
                hole, is_empty = spare.holes.get(device.id, 0), device.id in spare.empty
                most = math.inf if is_empty else max(hole - device.overhead_bytes, 0)
                free += 1 if is_empty else hole / device.size_bytes
                if most != (before := self._counted[at]):
                    room = self._room[device.type]
                    if before:
                        del room[bisect_left(room, before)]
                    if most:
                        insort(room, most)
                    self._hole[at] = hole
                    self._most[at] = self._counted[at] = most
            self._cpus[n], self._memory[n], self._free[n] = spare.cpus, spare.memory_bytes, free
            self._unstranded.add(n)

    def _restrand(self) -> None:
        if changed := list(self._unstranded):
            self._stranded[changed] = self._strand(
                self._free[changed], self._cpus[changed], self._memory[changed]
            )
            self._unstranded.clear()

    def _strand(self, free: Floats, cpus: Floats, memory: Floats) -> Floats:
        """How many of the free devices are likely to stay idle for lack of CPUs or host memory."""
        divisor = np.maximum(free, 1e-9)
        return free * np.maximum(self._lacks_cpus(cpus / divisor), self._lacks_memory(memory / divisor))


def _shortfall(asked: Floats, devices: Floats) -> Callable[[Floats], Floats]:
    """From what a node has for each free device, the part of them that a typical job leaves idle."""
    total, asks = devices.sum(), asked > 0
    if not asks.any():
        return np.zeros_like
    ratios, weights = asked[asks] / devices[asks], devices[asks] / total
    points = np.append(0, np.unique(np.quantile(ratios, np.linspace(0, 1, 17))))
    idle = np.maximum(1 - points[:, None] / ratios, 0) @ weights
    return lambda amounts: np.interp(amounts, points, idle)
