"""Devices and CPUs that no job holds, now or once the workers on their way out are gone."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from elastrain_gpu_expander.snapshot import Device, Job, Node, Placement, Worker

Layout = dict[str, int]
"""Workers by node."""

_Shelf = tuple[int, bool, frozenset[str]]
"""How many devices a node has spare, whether one of them is still busy, and their types."""


class Room:
    """Nodes lie on shelves by what they have spare, so that a search need not look at each of them."""

    def __init__(self, nodes: Iterable[Node], jobs: Iterable[Job] = ()) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._devices = {device.id: device for node in self.nodes.values() for device in node.devices}
        self._spare = {name: {d.id: d for d in node.devices} for name, node in self.nodes.items()}
        self._cpus = {name: node.cpus for name, node in self.nodes.items()}
        self.busy: set[str] = set()
        """Devices that a process holds at this moment, whatever is planned for them."""
        for job in jobs:
            for worker in job.workers:
                self.busy.update(worker.device_ids)
                if not worker.stopping and worker.node in self.nodes:
                    self._cpus[worker.node] -= job.threads
                    for device_id in worker.device_ids:
                        self._spare[worker.node].pop(device_id, None)
        self.spare_by_type = Counter(d.type for spare in self._spare.values() for d in spare.values())
        self._shelves: dict[_Shelf, dict[str, None]] = {}
        self._shelf_of: dict[str, _Shelf] = {}
        self._unshelved = dict.fromkeys(self.nodes)

    def free(self, job: Job, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if worker.node in self.nodes:
                self._cpus[worker.node] += job.threads
                for device in filter(None, map(self._devices.get, worker.device_ids)):
                    self._spare[worker.node][device.id] = device
                    self.spare_by_type[device.type] += 1
                self._unshelved[worker.node] = None

    def book(self, job: Job, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if worker.node in self.nodes:
                self._cpus[worker.node] -= job.threads
                for device_id in worker.device_ids:
                    if device := self._spare[worker.node].pop(device_id, None):
                        self.spare_by_type[device.type] -= 1
                self._unshelved[worker.node] = None

    def is_spare(self, job: Job, workers: Sequence[Worker]) -> bool:
        return all(
            worker.node in self.nodes and all(each in self._spare[worker.node] for each in worker.device_ids)
            for worker in workers
        ) and all(
            self._cpus[node] >= count * job.threads
            for node, count in Counter(w.node for w in workers).items()
        )

    def suitable_devices(self, job: Job) -> int:
        return sum(job.suits(device) for spare in self._spare.values() for device in spare.values())

    def capacity(self, job: Job, node: str, types: Collection[str]) -> int:
        """How many more of the job's workers the node can take."""
        by_cpus = max(self._cpus[node], 0) // job.threads
        return (
            min(by_cpus, len(self._usable(job, node, types)) // job.gpus) if job.gpus and by_cpus else by_cpus
        )

    def find(
        self,
        job: Job,
        workers: int,
        types: Collection[str],
        near: Iterable[str] = (),
        closed: Collection[str] = (),
    ) -> Layout | None:
        """Room on the fewest nodes, those `near` first. It books nothing."""
        if workers * job.gpus > sum(self.spare_by_type[name] for name in types):
            return None
        layout: Layout = {}
        for node in near:
            if workers and node in self.nodes and (count := min(self.capacity(job, node, types), workers)):
                layout[node] = count
                workers -= count
        if not workers:
            return layout
        self._shelve()
        shelves = [
            s for s in self._shelves if not job.gpus or (s[0] >= job.gpus and not s[2].isdisjoint(types))
        ]
        # The tightest fit leaves whole nodes to large jobs. But a chief stays put, so it needs room to grow.
        sign = -1 if job.live and not job.staying and job.logical_workers > workers else 1
        tightest = sorted(
            shelves, key=lambda shelf: (shelf[1] and not job.workers, sign * shelf[0], shelf[1])
        )
        widest = self._on(sorted(shelves, key=lambda shelf: (-shelf[0], shelf[1])), layout, closed)
        while True:
            for node in self._on([s for s in tightest if s[0] >= workers * job.gpus], layout, closed):
                if self.capacity(job, node, types) >= workers:
                    return layout | {node: workers}
            for node in widest:
                if count := self.capacity(job, node, types):
                    layout[node] = count
                    workers -= count
                    break
            else:
                return None

    def take(self, job: Job, layout: Layout, types: Collection[str]) -> list[Worker]:
        """Book a layout for workers that have no id yet."""
        workers = []
        for node, count in layout.items():
            ids = sorted(
                self._usable(job, node, types), key=lambda each: (each in self.busy, len(each), each)
            )
            workers += [Worker(0, node, tuple(ids[n * job.gpus : (n + 1) * job.gpus])) for n in range(count)]
        self.book(job, workers)
        return workers

    def placement(self, worker: Worker) -> Placement:
        return Placement(worker.node, tuple(self._devices[each] for each in worker.device_ids))

    def _usable(self, job: Job, node: str, types: Collection[str]) -> list[str]:
        spare: Iterable[Device] = self._spare[node].values()
        return [d.id for d in spare if d.type in types and job.needed_bytes <= (d.offered_bytes or 0)]

    def _on(self, shelves: list[_Shelf], used: Layout, closed: Collection[str]) -> Iterator[str]:
        return (n for shelf in shelves for n in self._shelves[shelf] if n not in used and n not in closed)

    def _shelve(self) -> None:
        for node in self._unshelved:
            if old := self._shelf_of.pop(node, None):
                del self._shelves[old][node]
                if not self._shelves[old]:
                    del self._shelves[old]
            if self._cpus[node] > 0:
                spare = self._spare[node]
                shelf = len(spare), not self.busy.isdisjoint(spare), frozenset(d.type for d in spare.values())
                self._shelves.setdefault(shelf, {})[node] = None
                self._shelf_of[node] = shelf
        self._unshelved.clear()
