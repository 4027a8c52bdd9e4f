"""Devices, CPUs and memory that no job holds, now or once the workers on their way out are gone."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from elastrain_gpu_expander.model.occupancy import Occupancy, hole
from elastrain_gpu_expander.model.snapshot import Device, Job, Node, Worker

if TYPE_CHECKING:
    from elastrain_gpu_expander.model.packing import Packer

Layout = dict[str, int]
"""Workers by node."""

_Shelf = tuple[int, bool, frozenset[str]]
"""How many empty devices a node has, whether one of them is still busy, and their types."""


class FreeCapacity:
    """Nodes lie on shelves by what they have spare, so that a search need not look at each of them.

    Data workers take no room here, since they give way to any trainer.
    """

    def __init__(
        self, nodes: Iterable[Node], jobs: Iterable[Job], occupancy: Occupancy, *, pack: bool = False
    ) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._occupancy, self._pack = occupancy, pack
        self._devices = {d.id: d for node in self.nodes.values() for d in node.sound_devices}
        self._spare = {name: {d.id: d for d in node.sound_devices} for name, node in self.nodes.items()}
        self._sharers: dict[str, dict[str, dict[str, Worker]]] = {name: {} for name in self.nodes}
        """By node, device and job."""
        self.cpus = {name: node.cpus for name, node in self.nodes.items()}
        self.memory_bytes = {name: node.memory_bytes or math.inf for name, node in self.nodes.items()}
        self.spare_by_type = dict(Counter([device.type for device in self._devices.values()]))
        self.spare_devices = len(self._devices)
        self._shelves: dict[_Shelf, dict[str, None]] = {}
        self._shelf_of: dict[str, _Shelf] = {}
        self._unshelved = dict.fromkeys(self.nodes)
        self._holes: dict[str, dict[str, int]] = {}
        self._packer: Packer | None = None
        for job in jobs:
            if job.staying:
                self.book(job, job.staying)
            if len(job.staying) < len(job.workers):
                self.book_frozen(worker for worker in job.workers if worker.freezing)

    def release(self, job: Job, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if worker.node in self.nodes:
                self._charge(worker.node, -job.cpus, -job.memory_bytes)
                sharers = self._sharers[worker.node]
                for device in filter(None, map(self._devices.get, worker.device_ids)):
                    if worker.shared:
                        del sharers[device.id][job.id]
                        if sharers[device.id]:
                            continue
                        del sharers[device.id]
                    self._spare[worker.node][device.id] = device
                    self.spare_by_type[device.type] += 1
                    self.spare_devices += 1

    def book(self, job: Job, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if (spare := self._spare.get(worker.node)) is not None:
                self._charge(worker.node, job.cpus, job.memory_bytes)
                for device_id in worker.device_ids:
                    if device := spare.pop(device_id, None):
                        self.spare_by_type[device.type] -= 1
                        self.spare_devices -= 1
                    if worker.shared and device_id in self._devices:
                        self._sharers[worker.node].setdefault(device_id, {})[job.id] = worker

    def book_frozen(self, workers: Iterable[Worker], times: int = 1) -> None:
        """The host memory that they keep. -1 `times` gives it back."""
        for worker in workers:
            if worker.node in self.nodes:
                self._charge(worker.node, 0, times * worker.frozen_bytes)

    def is_spare(self, job: Job, workers: Sequence[Worker]) -> bool:
        return all(
            worker.node in self.nodes and all(self._has_room(worker, each) for each in worker.device_ids)
            for worker in workers
        ) and all(self.hosts(job, node) >= count for node, count in Counter(w.node for w in workers).items())

    def holes(self, node: str) -> dict[str, int]:
        """The largest share that each of the node's empty or shared devices can grant."""
        if (holes := self._holes.get(node)) is None:
            holes = self._holes[node] = {each: d.offered_bytes or 0 for each, d in self._spare[node].items()}
            for each, sharers in self._sharers[node].items():
                holes[each] = hole(self._devices[each], sharers.values(), self._occupancy.jobs_per_card)
        return holes

    def suitable_devices(self, job: Job) -> int:
        types = {name for name in self.spare_by_type if job.takes(name)}
        return sum(len(self._usable(job, node, types)) for node in self.nodes if job.may_use(node))

    def hosts(self, job: Job, node: str) -> int:
        """For how many more of the job's workers the node has CPUs and host memory."""
        count = max(self.cpus[node], 0) // job.cpus
        if job.memory_bytes and self.memory_bytes[node] < count * job.memory_bytes:
            return max(int(self.memory_bytes[node]), 0) // job.memory_bytes
        return count

    def capacity(self, job: Job, node: str, types: Collection[str], *, idle: bool = False) -> int:
        """How many more of the job's workers the node can take, if `idle` only on devices that are."""
        if job.frozen:
            own = [worker for worker in job.frozen if worker.node == node]
            return len(own) if own and self.is_spare(job, own) else 0
        count = self.hosts(job, node) if job.may_use(node) else 0
        if not (job.gpus and count):
            return count
        usable = self._usable(job, node, types)
        if idle:
            usable = {each: share for each, share in usable.items() if self._is_idle(node, each)}
        return min(count, len(usable) // job.gpus)

    def may_hold(self, job: Job) -> bool:
        """Its minimum, by a count of all types of device. On a full cluster, most of a queue ends here."""
        if not (job.shares or job.frozen):
            return job.min_workers * job.gpus <= self.spare_devices
        return self.most_workers(job, self.spare_by_type) >= job.min_workers

    def most_workers(self, job: Job, types: Collection[str]) -> int:
        """No more than so many can be added, by a count of devices alone."""
        if job.frozen or not job.gpus:
            return job.max_workers
        if job.shares and (self._packer or not self._spare_of(types)):
            self._packer = self._packer or self._new_packer()
            return self._packer.devices_for(job, types) // job.gpus
        if job.shares:
            return job.max_workers
        return self._spare_of(types) // job.gpus

    def find(
        self,
        job: Job,
        workers: int,
        types: Collection[str],
        near: Sequence[str] = (),
        closed: Collection[str] = (),
    ) -> Layout | None:
        """Room on the fewest nodes, those `near` first. It books nothing."""
        if job.frozen:
            places = Counter(worker.node for worker in job.frozen)
            is_free = workers == len(job.frozen) and self.is_spare(job, job.frozen)
            is_in_pool = is_free and all(
                self._devices[d].type in types for w in job.frozen for d in w.device_ids
            )
            return dict(places) if is_in_pool and places.keys().isdisjoint(closed) else None
        if node := job.pinned_node:
            fits = node in self.nodes and node not in closed and self.capacity(job, node, types) >= workers
            return {node: workers} if fits else None
        has_empty = workers * job.gpus <= self._spare_of(types)
        if not job.shares and not has_empty:
            return None
        # The tightest fit leaves whole nodes to large jobs. But a chief stays put, so it needs room to grow.
        will_grow = job.live and not job.staying and job.logical_workers > workers
        if has_empty and (not self._pack or (will_grow and not job.shares)):
            nearby = self._near(job, workers, types, near, job.shares) if near else {}
            layout = self._find_empty(job, workers, types, nearby, closed, will_grow)
            if layout or not job.shares:
                return layout
        return self._find_packed(job, workers, types, near, closed)

    def take(self, job: Job, layout: Layout, types: Collection[str]) -> list[Worker]:
        """Book a layout for workers that have no id yet."""
        workers = [worker for worker in job.frozen if worker.node in layout]
        for node, count in () if job.frozen else layout.items():
            shares = self._usable(job, node, types)
            ids = self._best_first(job, node, shares)
            for n in range(count):
                own = tuple(ids[n * job.gpus : (n + 1) * job.gpus])
                share = shares[own[0]] if own else 0
                grant = share or min([self._devices[each].offered_bytes or 0 for each in own] or [0])
                workers.append(Worker(0, node, own, False, grant, share > 0))
        self.book(job, workers)
        return workers

    def _spare_of(self, types: Collection[str]) -> int:
        count = 0
        for name in types:
            count += self.spare_by_type.get(name, 0)
        return count

    def _near(
        self, job: Job, workers: int, types: Collection[str], near: Sequence[str], idle: bool
    ) -> Layout:
        layout: Layout = {}
        for node in near:
            if workers and node in self.nodes and (count := self.capacity(job, node, types, idle=idle)):
                layout[node] = min(count, workers)
                workers -= layout[node]
        return layout

    def _find_empty(
        self,
        job: Job,
        workers: int,
        types: Collection[str],
        layout: Layout,
        closed: Collection[str],
        will_grow: bool,
    ) -> Layout | None:
        if not (workers := workers - sum(layout.values())):
            return layout
        self._shelve()
        shelves = [
            s for s in self._shelves if not job.gpus or (s[0] >= job.gpus and not s[2].isdisjoint(types))
        ]
        sign = -1 if will_grow else 1
        tightest = sorted(
            shelves, key=lambda shelf: (shelf[1] and not job.workers, sign * shelf[0], shelf[1])
        )
        widest = None
        while True:
            for node in self._on([s for s in tightest if s[0] >= workers * job.gpus], layout, closed):
                if self.capacity(job, node, types, idle=job.shares) >= workers:
                    return layout | {node: workers}
            widest = widest or self._on(sorted(shelves, key=lambda s: (-s[0], s[1])), layout, closed)
            for node in widest:
                if count := self.capacity(job, node, types, idle=job.shares):
                    layout[node] = count
                    workers -= count
                    break
            else:
                return None

    def _find_packed(
        self, job: Job, workers: int, types: Collection[str], near: Sequence[str], closed: Collection[str]
    ) -> Layout | None:
        packer = self._packer = self._packer or self._new_packer()
        if packer.devices_for(job, types) < workers * job.gpus:
            return None
        layout = self._near(job, workers, types, near, idle=False)
        while missing := workers - sum(layout.values()):
            ranked = (n for n in packer.ranked(job, missing, types) if n not in layout and n not in closed)
            node = next((n for n in ranked if self.capacity(job, n, types)), None)
            if node is None:
                return None
            layout[node] = min(self.capacity(job, node, types), missing)
        return layout

    def _new_packer(self) -> "Packer":
        # NumPy is loaded only once a cluster has something to pack.
        from elastrain_gpu_expander.model.packing import Packer, Spare

        return Packer(
            {name: node.sound_devices for name, node in self.nodes.items()},
            self._occupancy,
            lambda n: Spare(self.cpus[n], self.memory_bytes[n], self._spare[n], self.holes(n)),
        )

    def _usable(self, job: Job, node: str, types: Collection[str]) -> dict[str, int]:
        """The devices that can take a worker, each with its share, which is 0 for the whole of it."""
        whole = {d.id: 0 for d in self._spare[node].values() if d.type in types and job.fits(d)}
        if not job.shares:
            return whole
        # A worker has one grant for all of its devices.
        least = job.needed_bytes + (self.nodes[node].overhead_bytes if job.gpus > 1 else 0)
        shares = {}
        for each, size in self.holes(node).items():
            share = max(job.needed_bytes + self._devices[each].overhead_bytes, least)
            is_apart = job.id not in self._sharers[node].get(each, ())
            if share <= size and is_apart and self._devices[each].type in types:
                shares[each] = share
        if job.gpus == 1:
            return whole | shares
        return shares if len(shares) // job.gpus >= len(whole) // job.gpus else whole

    def _best_first(self, job: Job, node: str, shares: dict[str, int]) -> list[str]:
        if not job.shares and self._occupancy.tenants.keys().isdisjoint(shares):  # all are idle, and so alike
            return sorted(sorted(shares), key=len)
        return sorted(shares, key=lambda each: self._rank(job, node, each, shares[each]))

    def _rank(self, job: Job, node: str, device_id: str, share: int) -> tuple[object, ...]:
        """Of a node's devices, the lowest is taken first."""
        if not share:
            tenants = self._occupancy.tenants.get(device_id)
            evicted = (
                sum(worker.shared and not worker.stopping for worker in tenants.values()) if tenants else 0
            )
            return bool(tenants), True, evicted, len(device_id), device_id
        waits = not self._occupancy.admits(job, self._devices[device_id], share)
        is_second_best = (device_id in self._spare[node]) == self._pack
        return waits, False, is_second_best, self._hole(node, device_id), len(device_id), device_id

    def _hole(self, node: str, device_id: str) -> int:
        return self.holes(node)[device_id]

    def _is_idle(self, node: str, device_id: str) -> bool:
        return device_id in self._spare[node] and device_id not in self._occupancy.tenants

    def _has_room(self, worker: Worker, device_id: str) -> bool:
        if device_id in self._spare[worker.node]:
            return True
        sharers = self._sharers[worker.node].get(device_id)
        if not (sharers and worker.shared):
            return False
        # Running workers stay together even where the offer has fallen below their grants.
        is_as_it_was = all(each.id for each in (worker, *sharers.values()))
        return is_as_it_was or worker.grant_bytes <= self._hole(worker.node, device_id)

    def _charge(self, node: str, cpus: int, memory_bytes: int) -> None:
        self.cpus[node] -= cpus
        self.memory_bytes[node] -= memory_bytes
        self._unshelved[node] = None
        self._holes.pop(node, None)
        if self._packer:
            self._packer.touch(node)

    def _on(self, shelves: list[_Shelf], used: Layout, closed: Collection[str]) -> Iterator[str]:
        return (n for shelf in shelves for n in self._shelves[shelf] if n not in used and n not in closed)

    def _shelve(self) -> None:
        for node in self._unshelved:
            if old := self._shelf_of.pop(node, None):
                del self._shelves[old][node]
                if not self._shelves[old]:
                    del self._shelves[old]
            if self.cpus[node] > 0:
                spare: dict[str, Device] = self._spare[node]
                is_busy = not self._occupancy.tenants.keys().isdisjoint(spare)
                shelf = len(spare), is_busy, frozenset([d.type for d in spare.values()])
                self._shelves.setdefault(shelf, {})[node] = None
                self._shelf_of[node] = shelf
        self._unshelved.clear()
