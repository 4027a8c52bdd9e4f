"""How many workers each job is due, and on which types of device. Nodes play no part yet."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from elastrain_gpu_expander.shares import Shares
from elastrain_gpu_expander.snapshot import Job
from elastrain_gpu_expander.speeds import mix
from elastrain_gpu_expander.survey import Survey

# In devices. Shares drift with recent use, and without this a device would go to and fro on a near tie.
_HOLDERS_EDGE = 0.5
_MINIMUM, _GROWTH, _UNPRICED = 0, 1, -float("inf")


@dataclass
class Due:
    workers: int = 0
    pool: tuple[str, ...] = ()
    by_type: dict[str, int] = field(default_factory=dict)
    """Devices."""


@dataclass
class _Account:
    """One user's jobs, next step first. Jobs that take no device have an account of their own."""

    weight: float
    given: int = 0
    steps: list[tuple[int, int, float, int, int]] = field(default_factory=list)
    """A heap of (stage, -priority, rank within these, index of the job, size)."""


def due_sizes(survey: Survey, shares: Shares) -> dict[str, Due]:
    """Devices go out a step at a time, to the user who would then have the fewest for their weight.

    So what one user cannot use, others get. A user's jobs all get their minimum first. After that, each step
    goes to the job that gains most for each device.
    """
    dealer = _Dealer(survey, shares)
    for job in survey.jobs:
        if job.staying and (not job.resumable or job.id in shares.on_turn):
            dealer.pin(job)
    for job in [job for job in survey.jobs if job.urgent] + ([shares.reserved] if shares.reserved else []):
        dealer.give(job, job.floor)
    dealer.deal()
    return dealer.dues


class _Dealer:
    def __init__(self, survey: Survey, shares: Shares) -> None:
        self._survey = survey
        self._left = dict(survey.devices)
        self._cpus = sum(node.cpus for node in survey.open_nodes)
        self._quota_left = {name: survey.quota(name) for name in survey.cluster.users}
        self._accounts = {
            (name, takes_devices): _Account(weight)
            for name, weight in shares.weights.items()
            for takes_devices in (True, False)
        }
        self._worths: dict[str, dict[int, float]] = {}
        self.dues = {job.id: Due() for job in survey.jobs}
        for job in survey.cluster.jobs:
            if job.id not in self.dues:
                self._charge_for_holding(job, len(job.staying))

    def pin(self, job: Job) -> None:
        held = self._charge_for_holding(job, job.floor)
        own = {self._survey.type_under(worker) for worker in job.staying} if job.gpus else set()
        pool = next((pool for pool in self._survey.pools(job) if own.issubset(pool)), tuple(sorted(own)))
        self.dues[job.id] = Due(job.floor, pool, held)
        self._account(job).given += job.floor * max(job.gpus, 1)

    def give(self, job: Job, size: int) -> bool:
        due = self.dues[job.id]
        workers = size - due.workers
        pool = due.pool if due.workers else self._best_pool(job, size)
        if workers <= 0 or pool is None or workers > self._room(job, pool):
            return False
        due.workers, due.pool, devices = size, pool, workers * job.gpus
        self._cpus -= workers * job.threads
        self._quota_left[job.user] -= devices
        self._account(job).given += workers * max(job.gpus, 1)
        held = Counter(map(self._survey.type_under, job.staying)) if len(pool) > 1 else {}
        for limit in (held, None):  # of a mix, first the types that it has
            for name in pool:
                most = devices if limit is None else limit.get(name, 0) * job.gpus - due.by_type.get(name, 0)
                if (count := min(devices, most, self._left.get(name, 0))) > 0:
                    self._left[name] -= count
                    due.by_type[name] = due.by_type.get(name, 0) + count
                    devices -= count
        return True

    def deal(self) -> None:
        for index in range(len(self._survey.jobs)):
            self._queue_next_step(index)
        accounts = list(self._accounts.values())
        turns = [(level, n) for n, account in enumerate(accounts) if (level := self._level(account))]
        heapq.heapify(turns)
        while turns:
            _, n = heapq.heappop(turns)
            stage, _, _, index, size = heapq.heappop(accounts[n].steps)
            # A growth that no longer fits may have a smaller one behind it.
            if self.give(self._survey.jobs[index], size) or stage == _GROWTH:
                self._queue_next_step(index)
            if level := self._level(accounts[n]):
                heapq.heappush(turns, (level, n))

    def _queue_next_step(self, index: int) -> None:
        job = self._survey.jobs[index]
        size, steps = self.dues[job.id].workers, self._account(job).steps
        if size < job.min_workers:
            target = job.min_workers if size else job.floor
            heapq.heappush(steps, (_MINIMUM, -job.priority, not job.workers, index, target))
        elif size < job.max_workers:
            heapq.heappush(steps, (_GROWTH, -job.priority, _UNPRICED, index, 0))

    def _level(self, account: _Account) -> float:
        """Where the account would stand after its next step, or 0 if it has none."""
        while account.steps:
            stage, priority, rank, index, size = account.steps[0]
            job = self._survey.jobs[index]
            if rank != _UNPRICED:
                more = (size - self.dues[job.id].workers) * max(job.gpus, 1)
                return (account.given + more - _HOLDERS_EDGE * (size <= len(job.workers))) / account.weight
            heapq.heappop(account.steps)  # priced only now, since on a full cluster most never get here
            gain, size = self._best_growth(job)
            if size:
                heapq.heappush(account.steps, (stage, priority, -gain, index, size))
        return 0.0

    def _best_growth(self, job: Job) -> tuple[float, int]:
        """The larger size that gains most for each device, and that gain."""
        due = self.dues[job.id]
        most = min(due.workers + self._room(job, due.pool), job.max_workers)
        if most <= due.workers:
            return 0.0, 0
        if job.id not in self._worths:
            self._worths[job.id] = self._survey.outlook(job).worth_by_size(mix(due.pool))
        worths = self._worths[job.id]
        base, best_gain, best_size = worths[due.workers], 0.0, 0
        for size, worth in worths.items():
            if due.workers < size <= most and (gain := (worth - base) / (size - due.workers)) > best_gain:
                best_gain, best_size = gain, size
        return best_gain / max(job.gpus, 1), best_size

    def _best_pool(self, job: Job, size: int) -> tuple[str, ...] | None:
        """Where the job is, or else where it would end soonest."""
        survey = self._survey
        pools = survey.pools(job)
        if job.staying and not pools:  # it was asked to grow beyond the cluster
            pools = [tuple(sorted({survey.type_under(worker) for worker in job.staying}))]
        pools = [pool for pool in pools if self._room(job, pool) >= size]
        if len(pools) < 2:
            return pools[0] if pools else None
        if job.staying:
            own = set(map(survey.type_under, job.staying))
            if pool := next((pool for pool in pools if own.issubset(pool)), None):
                return pool

        def fastest_step(pool: tuple[str, ...]) -> float:
            room = max(self._room(job, pool), job.min_workers)
            return min(seconds for n, seconds in survey.outlook(job).ladder(mix(pool)) if n <= room)

        return min(pools, key=fastest_step)

    def _room(self, job: Job, pool: tuple[str, ...]) -> int:
        by_cpus = self._cpus // job.threads
        if not job.gpus:
            return by_cpus
        devices = min(sum(self._left.get(name, 0) for name in pool), self._quota_left[job.user])
        return min(by_cpus, devices // job.gpus)

    def _charge_for_holding(self, job: Job, workers: int) -> dict[str, int]:
        held: Counter[str] = Counter()
        self._quota_left[job.user] -= workers * job.gpus
        for worker in self._survey.most_missed_first(job)[:workers]:
            if worker.node in self._survey.open_names:
                self._cpus -= job.threads
                held.update(self._survey.type_of[each] for each in worker.device_ids)
        for name, count in held.items():
            self._left[name] -= count
        return held

    def _account(self, job: Job) -> _Account:
        return self._accounts[job.user, job.gpus > 0]
