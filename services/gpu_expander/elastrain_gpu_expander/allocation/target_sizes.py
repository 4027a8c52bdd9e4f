"""How many workers each job should have, and on which types of device. Nodes play no part yet."""

import heapq
import math
from dataclasses import dataclass, field

from elastrain_gpu_expander.allocation.deferral import deferral
from elastrain_gpu_expander.allocation.fair_share import FairShares
from elastrain_gpu_expander.allocation.unallocated import Unallocated
from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.snapshot import Job
from elastrain_gpu_expander.model.throughput import mix

# In devices. Shares drift with recent use, and without this a device would go to and fro on a near tie.
_HOLDERS_EDGE = 0.5
_MINIMUM, _GROWTH, _LAST, _UNPRICED = 0, 1, 2, -float("inf")


@dataclass(slots=True)
class Target:
    workers: int = 0
    pool: tuple[str, ...] = ()
    by_type: dict[str, int] = field(default_factory=dict)
    """Devices."""


@dataclass
class _Account:
    """One user's jobs, next step first. Jobs that take no device have an account of their own."""

    weight: float
    given: float = 0
    has_refused_a_holder: bool = False
    is_plain: bool = True
    """All its jobs take whole devices."""
    steps: list[tuple[int, int, float, int, int]] = field(default_factory=list)
    """A heap of (stage, -priority, rank within these, index of the job, size)."""


def target_sizes(index: ClusterIndex, shares: FairShares) -> dict[str, Target]:
    """Devices go out a step at a time, to the user who would then have the fewest for their weight.

    So what one user cannot use, others get. A user's jobs get their minimum first, unless they are deferred.
    After that, each step goes to the job that gains most for each device.
    """
    allocator = _Allocator(index, shares)
    for job in index.jobs:
        if job.staying and not job.resumable:
            allocator.pin(job)
    for job in index.jobs:
        has_turn = job.id in shares.on_turn and not allocator.deferral.yields_its_turn(job, shares)
        if has_turn and job.resumable and allocator.has_quota_for(job):
            allocator.pin(job)
    for job in index.jobs:
        if job.urgent:
            allocator.give(job, job.floor)
    overdue = shares.first_overdue
    if overdue and (overdue.id not in shares.next_in_backlog or overdue.id in allocator.deferral.ranked):
        allocator.give(overdue, overdue.min_workers)
    allocator.allocate()
    return allocator.targets


def _is_confined(job: Job) -> bool:
    return bool(job.barred_nodes) and not job.shares


class _Allocator:
    def __init__(self, index: ClusterIndex, shares: FairShares) -> None:
        self._index = index
        self._unallocated = Unallocated(index)
        self._cpus = sum(node.cpus for node in index.open_nodes)
        self._memory_bytes = sum(node.memory_bytes or math.inf for node in index.open_nodes)
        self._quota_left: dict[str, float] = {name: index.quota(name) for name in index.cluster.users}
        self._unbarred = {
            barred: sum(len(node.sound_devices) for node in index.open_nodes if node.name not in barred)
            for barred in {job.barred_nodes for job in index.jobs if _is_confined(job)}
        }
        """The devices left outside each set of nodes that bars some job. Shares are not counted."""
        self._refused: dict[str, int] = {}
        """The smallest size for which a job's shares found no cards."""
        self._accounts = {
            (name, takes_devices): _Account(weight)
            for name, weight in shares.weights.items()
            for takes_devices in (True, False)
        }
        self.deferral = deferral(index, shares)
        self._values: dict[tuple[str, tuple[str, ...]], dict[int, float]] = {}
        self.targets = {job.id: Target() for job in index.jobs}
        for job in index.holders:
            if job.id not in self.targets:
                self._charge_for_holding(job, len(job.staying))

    def has_quota_for(self, job: Job) -> bool:
        """For its floor. A quota can be lowered while the job runs."""
        return not job.gpus or self._index.devices_at(job, job.floor) <= self._quota_left[job.user] + ROUNDING

    def pin(self, job: Job) -> None:
        held = self._charge_for_holding(job, job.floor)
        own = {self._index.type_under(worker) for worker in job.staying} if job.gpus else set()
        pool = next((pool for pool in self._index.pools(job) if own.issubset(pool)), tuple(sorted(own)))
        self.targets[job.id] = Target(job.floor, pool, held)
        self._account(job).given += self._step(job, 0, job.floor, pool)

    def give(self, job: Job, size: int) -> bool:
        target = self.targets[job.id]
        workers = size - target.workers
        if target.workers:
            pool = target.pool if 0 < workers <= self._room(job, target.pool) else None
        else:
            pool = self._best_pool(job, size)
        if pool is None:
            return False
        step = self._step(job, target.workers, size, pool)
        in_quota = not job.gpus or step <= self._quota_left[job.user] + ROUNDING
        taken = self._unallocated.take(job, target.workers, size, pool, target.by_type) if in_quota else None
        if taken is None:
            self._refused[job.id] = size
            return False
        target.workers, target.pool = size, pool
        for name, count in taken.items():
            target.by_type[name] = target.by_type.get(name, 0) + count
        for barred in self._bars_on(job) if job.barred_nodes else ():
            self._unbarred[barred] -= workers * job.gpus
        self._cpus -= workers * job.cpus
        self._memory_bytes -= workers * job.memory_bytes
        self._quota_left[job.user] -= step * bool(job.gpus)
        self._account(job).given += step
        return True

    def allocate(self) -> None:
        for position, job in enumerate(self._index.jobs):
            self._queue_next_step(position)
            if not (job.gpus and self._index.is_plain(job)):
                self._account(job).is_plain = False
        accounts = list(self._accounts.values())
        turns = [(level, n) for n, account in enumerate(accounts) if (level := self._level(account))]
        heapq.heapify(turns)
        while turns:
            _, n = heapq.heappop(turns)
            stage, _, _, position, size = heapq.heappop(accounts[n].steps)
            job = self._index.jobs[position]
            if accounts[n].is_plain and not self._has_a_device_for(job.user):
                continue  # the rest of its queue, however long, would be refused job by job
            # A share would slip in behind a job that was refused, and take the quota that it needs to stay.
            is_held_back = (
                job.shares and not job.workers and stage == _MINIMUM and accounts[n].has_refused_a_holder
            )
            # A growth that no longer fits may have a smaller one behind it.
            if (not is_held_back and self.give(job, size)) or stage == _GROWTH:
                self._queue_next_step(position)
            elif job.staying:
                accounts[n].has_refused_a_holder = True
            if level := self._level(accounts[n]):
                heapq.heappush(turns, (level, n))

    def _has_a_device_for(self, user: str) -> bool:
        return self._quota_left[user] + ROUNDING >= 1 and self._unallocated.has_whole_devices

    def _queue_next_step(self, position: int) -> None:
        job = self._index.jobs[position]
        size, steps = self.targets[job.id].workers, self._account(job).steps
        if size < job.min_workers and job.id not in self.deferral.ranked:
            least = job.min_workers if size else job.floor
            stage = _LAST if job.id in self.deferral.last else _MINIMUM
            heapq.heappush(steps, (stage, -job.priority, not job.workers, position, least))
        elif size < job.max_workers:
            heapq.heappush(steps, (_GROWTH, -job.priority, _UNPRICED, position, 0))

    def _level(self, account: _Account) -> float:
        """Where the account would stand after its next step, or 0 if it has none."""
        while account.steps:
            stage, priority, rank, position, size = account.steps[0]
            job = self._index.jobs[position]
            if rank != _UNPRICED:
                target = self.targets[job.id]
                more = self._step(job, target.workers, size, target.pool)
                if stage == _GROWTH and job.shares:  # each worker breaks into another card
                    more = (size - target.workers) * job.gpus
                if size <= len(job.workers):
                    return (account.given + more - _HOLDERS_EDGE * min(more, 1)) / account.weight
                # However small a share, it does not take a user's only device without waiting for its turn.
                return max(account.given + more, _HOLDERS_EDGE + ROUNDING) / account.weight
            heapq.heappop(account.steps)  # priced only now, since on a full cluster most never get here
            gain, size = self._best_growth(job)
            if size:
                heapq.heappush(account.steps, (stage, priority, -gain, position, size))
        return 0.0

    def _best_growth(self, job: Job) -> tuple[float, int]:
        """The most that a larger size gains for each device, and the next size on the way there."""
        target = self.targets[job.id]
        pool = target.pool if target.workers else self._best_pool(job, job.min_workers)
        if pool is None:
            return 0.0, 0
        most = min(target.workers + self._room(job, pool), job.max_workers)
        most = min(most, self._refused.get(job.id, most + 1) - 1)
        if job.id in self.deferral.on_trial:
            most = min(most, self._index.utility(job).per_node)
        if most <= target.workers:
            return 0.0, 0
        if (job.id, pool) not in self._values:
            self._values[job.id, pool] = self._index.utility(job).value_by_size(mix(pool))
        values = self._values[job.id, pool]
        base, best_gain, best_size = values.get(target.workers, 0.0), 0.0, 0
        for size, value in values.items():
            if (
                target.workers < size <= most
                and (gain := (value - base) / (size - target.workers)) > best_gain
            ):
                best_gain, best_size = gain, size
        if (
            len(self._accounts) > 2
        ):  # users take turns, so a long stride would cost its owner the devices between
            between = (n for n, value in values.items() if target.workers < n < best_size and value > base)
            best_size = min(between, default=best_size)
        return best_gain / (self._index.new_portion(job, pool) or 1), best_size

    def _best_pool(self, job: Job, size: int) -> tuple[str, ...] | None:
        """Where the job is, or else where it would end soonest."""
        index = self._index
        pools = index.pools(job)
        if job.staying and not pools:  # it was asked to grow beyond the cluster
            pools = [tuple(sorted({index.type_under(worker) for worker in job.staying}))]
        elif job.staying:
            own = set(map(index.type_under, job.staying))
            for pool in pools:
                if own.issubset(pool) and self._room(job, pool) >= size:
                    return pool
        rooms = {pool: room for pool in pools if (room := self._room(job, pool)) >= size}
        if len(rooms) < 2:
            return next(iter(rooms), None)
        utility, best, fastest = index.utility(job), None, math.inf
        for pool, room in rooms.items():
            for n, seconds in utility.ladder(mix(pool)):
                if seconds < fastest and (n <= room or n == job.min_workers):
                    best, fastest = pool, seconds
        return best

    def _room(self, job: Job, pool: tuple[str, ...]) -> int:
        """At most so many more workers."""
        index, count = self._index, self._cpus // job.cpus
        if job.gpus and not (count := min(count, self._unallocated.devices_left(job, pool) // job.gpus)):
            return 0
        if job.memory_bytes and self._memory_bytes < count * job.memory_bytes:
            count = int(self._memory_bytes) // job.memory_bytes
        if not job.gpus:
            return count
        for barred in self._bars_on(job) if job.barred_nodes else ():
            count = min(count, self._unbarred[barred] // job.gpus)
        by_quota = index.workers_within(job, self._quota_left[job.user], pool)
        if not index.is_plain(job):  # those that it has may count for less than new ones
            by_quota += max(len(job.staying) - self.targets[job.id].workers, 0)
        return min(count, by_quota)

    def _bars_on(self, job: Job) -> list[frozenset[str]]:
        """The sets that all its workers must lie outside of."""
        return (
            [barred for barred in self._unbarred if barred <= job.barred_nodes] if _is_confined(job) else []
        )

    def _step(self, job: Job, had: int, size: int, pool: tuple[str, ...]) -> float:
        """What going from one size to another adds to the job's account."""
        if not job.gpus or self._index.is_plain(job):
            return (size - had) * max(job.gpus, 1)
        return self._index.devices_at(job, size, pool) - self._index.devices_at(job, had, pool)

    def _charge_for_holding(self, job: Job, workers: int) -> dict[str, int]:
        held: dict[str, int] = {}
        for worker in self._index.most_missed_first(job)[:workers]:
            self._quota_left[job.user] -= self._index.portion(worker)
            if self._index.is_open(worker):
                for barred in self._bars_on(job) if job.may_use(worker.node) else ():
                    self._unbarred[barred] -= job.gpus
                self._cpus -= job.cpus
                self._memory_bytes -= job.memory_bytes
                self._unallocated.hold(job, worker)
                for name in map(self._index.type_of.__getitem__, worker.device_ids):
                    held[name] = held.get(name, 0) + 1
        return held

    def _account(self, job: Job) -> _Account:
        return self._accounts[job.user, job.gpus > 0]
