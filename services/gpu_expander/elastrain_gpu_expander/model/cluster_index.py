"""What every step of a decision looks up: the cluster's devices, and the jobs that contend for them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, combinations

from elastrain_gpu_expander.model.free_capacity import FreeCapacity
from elastrain_gpu_expander.model.occupancy import Occupancy
from elastrain_gpu_expander.model.snapshot import Device, Job, Snapshot, Worker
from elastrain_gpu_expander.model.utility import Utility

ROUNDING = 1e-9
"""Sums of fractions of devices may pass a quota by this much."""
_MOST_TYPES_TO_PAIR = 6


def _mixes(types: list[str]) -> list[tuple[str, ...]]:
    """Pairs too, so that a card that is too slow to help does not keep a job off a better one."""
    pairs = combinations(types, 2) if 2 < len(types) <= _MOST_TYPES_TO_PAIR else ()
    return [*pairs, tuple(types)]


class ClusterIndex:
    def __init__(self, cluster: Snapshot, now: float, occupancy: Occupancy) -> None:
        """`cluster` may show grants as already tightened, while `occupancy` has them as they are."""
        self.cluster = cluster
        self.now = now
        self.occupancy = occupancy
        self.open_nodes = [node for node in cluster.nodes if not node.draining]
        self.open_names = {node.name for node in self.open_nodes}
        self.device = {device.id: device for node in cluster.nodes for device in node.devices}
        self.type_of = {each: device.type for each, device in self.device.items()}
        self._open_devices = [device for node in self.open_nodes for device in node.sound_devices]
        self.devices = Counter(device.type for device in self._open_devices)
        self.crowded_out = [device for device in self._open_devices if device.is_crowded_out]
        self.lost_ids = {each for each, device in self.device.items() if device.lost}
        self._widest = max((len(node.sound_devices) for node in self.open_nodes), default=1)
        crowded = {device.id for device in self.crowded_out}
        self.holders = [job for job in cluster.jobs if job.staying]
        """Jobs with workers that stay, those that take no change included."""
        self._not_plain = {job.id for job in cluster.jobs if job.shares}
        for device_id, tenants in occupancy.tenants.items() if self.crowded_out else ():
            if device_id in crowded:
                self._not_plain.update(name for name, worker in tenants.items() if not worker.stopping)
        self._not_plain.update(job.id for job in self.holders for worker in job.staying if worker.shared)
        self._new_portions: dict[tuple[object, ...], float] = {}
        self._held_portions: dict[str, list[float]] = {}
        """What a job's first worker counts as, its first two, and so on."""
        self._least_room = min(
            ((d.offered_bytes or 0) - d.overhead_bytes for d in self._open_devices), default=0
        )
        self._most_missed: dict[str, tuple[Worker, ...]] = {}
        self._utilities: dict[str, Utility] = {}
        self._pools: dict[tuple[object, ...], list[tuple[str, ...]]] = {}
        self.jobs: list[Job] = []
        """Those that run, or could start in this decision."""
        self.far_back: set[str] = set()
        """Those behind so many like them that they could not. They need only a place in the queue."""
        self._sort_out_jobs()

    @cached_property
    def whole(self) -> FreeCapacity:
        """The cluster with no job on it."""
        return FreeCapacity(self.open_nodes, (), Occupancy((), self.cluster.jobs_per_card))

    @cached_property
    def once_thawed(self) -> "ClusterIndex":
        """The cluster with no job on it, not even a frozen one."""
        nodes = tuple(
            replace(node, memory_bytes=node.memory_bytes and node.memory_bytes + node.frozen_bytes)
            for node in self.open_nodes
        )
        return ClusterIndex(replace(self.cluster, nodes=nodes, jobs=()), self.now, self.occupancy)

    @cached_property
    def encroached(self) -> list[Device]:
        """Those that offer less than all of their memory."""
        return [device for device in self._open_devices if (device.offered_bytes or 0) < device.memory_bytes]

    @cached_property
    def roomiest(self) -> dict[str, Device]:
        """Of each type. Until a share has a device, this one stands in for it."""
        return {d.type: d for d in sorted(self._open_devices, key=lambda d: d.offered_bytes or 0)}

    def as_submitted(self, job: Job) -> Job:
        """The policy narrows the range of a job that it must leave alone. This is the job without that."""
        return self.occupancy.jobs[job.id]

    def utility(self, job: Job) -> Utility:
        if (utility := self._utilities.get(job.id)) is None:
            utility = self._utilities[job.id] = Utility(job, self.type_of, self._widest, self.now)
        return utility

    def pools(self, job: Job) -> list[tuple[str, ...]]:
        """The sets of device types that can hold the job: each type alone, then mixes if it allows them."""
        if (pools := self._pools.get(job.needs)) is None:
            pools = self._pools[job.needs] = self.pools_at(job, job.min_workers)
        return pools

    def pools_at(self, job: Job, size: int) -> list[tuple[str, ...]]:
        # Needs of memory differ from job to job, but on an empty cluster all are alike that fit every card.
        memory = min(job.needed_bytes, 1) if job.needed_bytes <= self._least_room else job.needed_bytes
        key = "at", size, memory, job.needs_but_for_size
        if (pools := self._pools.get(key)) is None:
            types = [name for name in sorted(self.devices) if job.takes(name)]
            pools = [(name,) for name in types] if job.gpus else [()]
            if len(pools) > 1 and (job.other_types or not job.exact):
                pools += _mixes(types)
            if job.exact and job.device_type:
                pools = [pool for pool in pools if job.device_type in pool or not job.gpus]
            pools = self._pools[key] = [pool for pool in pools if self.whole.find(job, size, pool)]
        return pools

    def most_missed_first(self, job: Job) -> tuple[Worker, ...]:
        """The chief first. A job that keeps the first few stays on few nodes, and off draining ones."""
        if len(job.staying) < 3 or self._is_on_one_node(job):
            return job.staying
        if job.id not in self._most_missed:
            (chief, *others), crowd = job.staying, Counter(worker.node for worker in job.staying)
            others.sort(key=lambda w: (not self.is_open(w), w.node != chief.node, -crowd[w.node], w.node))
            self._most_missed[job.id] = (chief, *others)
        return self._most_missed[job.id]

    def _is_on_one_node(self, job: Job) -> bool:
        return not self.lost_ids and len({worker.node for worker in job.staying}) == 1

    def is_open(self, worker: Worker) -> bool:
        """Whether its place could be given out again."""
        return worker.node in self.open_names and self.lost_ids.isdisjoint(worker.device_ids)

    def is_plain(self, job: Job) -> bool:
        """Whether all that it has and asks for are whole devices, each as good as any of its type."""
        return job.id not in self._not_plain

    def share_bytes(self, job: Job, device_type: str) -> int:
        """What a new worker would be granted on the type. 0: the whole device."""
        if not job.shares or not (device := self.roomiest.get(device_type)):
            return 0
        share = job.needed_bytes + device.overhead_bytes
        return share if share <= (device.offered_bytes or 0) else 0

    def portion(self, worker: Worker) -> float:
        """The devices that it counts as, in fair shares and quotas."""
        if not worker.shared:
            return len(worker.device_ids)
        if len(worker.device_ids) == 1 and (device := self.device.get(worker.device_ids[0])):
            return worker.grant_bytes / device.size_bytes
        sizes = (self.device[each].size_bytes for each in worker.device_ids if each in self.device)
        return len(worker.device_ids) * worker.grant_bytes / min(sizes, default=worker.grant_bytes)

    def portion_of(self, workers: Iterable[Worker]) -> float:
        total: float = 0
        for worker in workers:
            total += self.portion(worker) if worker.shared else len(worker.device_ids)
        return total

    def new_portion(self, job: Job, pool: Collection[str] = ()) -> float:
        """That of a worker that has no place yet: the least on the pool's types, or on any."""
        if not job.shares:
            return job.gpus
        key = job.id, *pool
        if (portion := self._new_portions.get(key)) is None:
            parts = [
                self.share_bytes(job, name) / self.roomiest[name].size_bytes or 1
                for name in pool or self.roomiest
                if name in self.roomiest and job.takes(name)
            ]
            portion = self._new_portions[key] = job.gpus * min(parts or [1])
        return portion

    def devices_at(self, job: Job, size: int, pool: Collection[str] = ()) -> float:
        """What the job would count as with so many workers, keeping those that it has."""
        if self.is_plain(job):
            return size * job.gpus
        if not (size and job.staying):
            return size and size * self.new_portion(job, pool)
        if (held := self._held_portions.get(job.id)) is None:
            held = self._held_portions[job.id] = list(
                accumulate(map(self.portion, self.most_missed_first(job)))
            )
        if size <= len(held):
            return held[size - 1]
        return held[-1] + (size - len(held)) * self.new_portion(job, pool)

    def workers_within(self, job: Job, devices: float, pool: Collection[str] = ()) -> int:
        """How many new workers count as no more than so many devices."""
        return math.floor((devices + ROUNDING) / self.new_portion(job, pool))

    def type_under(self, worker: Worker) -> str:
        return self.type_of.get(worker.device_ids[0], "") if worker.device_ids else ""

    def quota(self, user: str) -> int:
        quota = self.cluster.users[user].quota
        return 2**31 if quota is None else quota

    def waits_for_budget(self, job: Job) -> bool:
        """Only a job that has not begun does."""
        is_exempt = job.urgent or job.workers or job.frozen or job.device_seconds or not job.gpus
        return bool(self.cluster.users[job.user].budget_warning) and not is_exempt

    def fits_quota(self, job: Job) -> bool:
        quota = self.quota(job.user) + ROUNDING
        if job.min_workers * job.gpus <= quota:
            return True
        if job.min_workers * self.new_portion(job) > quota:
            return False
        # A share counts for more on a smaller card, and the large ones may be too few for the job.
        pools = self.pools(job)
        return not pools or any(self._devices_if_alone(job, pool) <= quota for pool in pools)

    def _devices_if_alone(self, job: Job, pool: tuple[str, ...]) -> float:
        workers = self.whole.take(job, self.whole.find(job, job.min_workers, pool) or {}, pool)
        self.whole.release(job, workers)
        return self.portion_of(workers)

    def _sort_out_jobs(self) -> None:
        cpus = sum(node.cpus for node in self.open_nodes)
        places: dict[tuple[object, ...], int] = {}
        """For how many more jobs of a kind the empty cluster may have room. -1: they can never run."""
        for job in self.cluster.jobs:
            if not job.max_workers:
                continue
            if job.staying:
                self.jobs.append(job)
                continue
            if (left := places.get(kind := job.kind)) is None:
                most = cpus if job.shares or not job.gpus else len(self._open_devices)
                left = places[kind] = most if self._can_ever_run(job) else -1
            if left > 0:
                places[kind] = left - 1
                self.jobs.append(job)
            elif left == 0:
                self.far_back.add(job.id)

    def _can_ever_run(self, job: Job) -> bool:
        is_allowed = not (self.cluster.users[job.user].revoked or self.waits_for_budget(job))
        return is_allowed and self.fits_quota(job) and bool(self.pools(job))
