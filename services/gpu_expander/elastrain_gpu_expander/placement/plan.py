"""A plan in the making: the workers that each job will have once it has been carried out."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from elastrain_gpu_expander.allocation.target_sizes import Target
from elastrain_gpu_expander.model.cluster_index import ROUNDING, ClusterIndex
from elastrain_gpu_expander.model.free_capacity import FreeCapacity, Layout
from elastrain_gpu_expander.model.snapshot import Job, Worker
from elastrain_gpu_expander.model.throughput import Shape, mix

_COOLDOWN_STARTS = 2
"""After a start, a job is left alone for this many times as long as the start takes."""


_Limits = dict[tuple[str, ...], int]
"""The most workers that a job could have in each pool."""


class _Option(NamedTuple):
    kept: list[Worker]
    layout: Layout
    pool: tuple[str, ...]


class Plan:
    def __init__(self, index: ClusterIndex) -> None:
        self.index = index
        self.free = FreeCapacity(
            index.open_nodes, index.cluster.jobs, index.occupancy, pack=index.cluster.pack
        )
        self.planned = {job.id: list(job.staying) for job in index.cluster.jobs}
        """Workers that are yet to start come last, and have the id 0."""
        self.evicted: set[str] = set()
        """The jobs that are stopped for urgent ones."""
        self.frozen: set[str] = set()
        """Those of them that are frozen."""
        self.devices_of: defaultdict[str, float] = defaultdict(float)
        for job in index.holders:
            self.devices_of[job.user] += index.portion_of(job.staying)

    def assign(self, job: Job, workers: Sequence[Worker]) -> None:
        if job.shares and workers == self.planned[job.id]:  # spares the packer a refresh
            return
        self.free.release(job, self.planned[job.id])
        self.free.book(job, workers)
        self.devices_of[job.user] += self.index.portion_of(workers) - self.index.portion_of(
            self.planned[job.id]
        )
        self.planned[job.id] = list(workers)

    def add(self, job: Job, layout: Layout, pool: tuple[str, ...]) -> None:
        added = self.free.take(job, layout, pool)
        self.devices_of[job.user] += self.index.portion_of(added)
        self.planned[job.id] = self.planned[job.id] + added

    def freeze(self, job: Job) -> None:
        self.frozen.add(job.id)
        self.free.book_frozen(job.kept_when_frozen)

    def has_minimum(self, job: Job) -> bool:
        return len(self.planned[job.id]) >= job.min_workers

    def is_untouched(self, job: Job) -> bool:
        planned = self.planned[job.id]
        return len(planned) == len(job.staying) and (not planned or planned[-1].id != 0)

    def most_by_quota(self, job: Job, pool: Collection[str] = ()) -> int:
        if not job.gpus:
            return job.max_workers
        more = self.index.workers_within(job, self.quota_left(job.user), pool)
        return min(len(self.planned[job.id]) + more, job.max_workers)

    def quota_left(self, user: str) -> float:
        return self.index.quota(user) - self.devices_of[user]

    def is_in_quota(self, job: Job, workers: Sequence[Worker]) -> bool:
        """Whether the job could have these workers instead of those planned."""
        more = self.index.portion_of(workers) - self.index.portion_of(self.planned[job.id])
        return not job.gpus or more <= self.quota_left(job.user) + ROUNDING

    def cut_to(self, job: Job, target: Target) -> None:
        """Give up what is beyond its target, and what is on a draining node or a lost device."""
        if not job.resumable and len(job.staying) == job.floor:
            return
        left = dict(target.by_type)
        kept: list[Worker] = []
        for worker in self.index.most_missed_first(job):
            kind = self.index.type_under(worker)
            is_wanted = len(kept) < target.workers and (not job.gpus or left.get(kind, 0) > 0)
            is_pinned = not job.resumable and len(kept) < job.floor
            is_open = self.index.is_open(worker)
            if is_pinned or (is_wanted and is_open):
                kept.append(worker)
                left[kind] = left.get(kind, 0) - job.gpus * is_open
        if len(kept) == len(job.staying):
            return
        if not (job.live and len(kept) >= job.floor and kept[0] is job.staying[0]):  # it can only stop whole
            kept = []
        self.assign(job, kept)

    def put_back(self, job: Job) -> None:
        """Undo as much of a cut as turned out to help nobody."""
        if self.is_untouched(job):
            return
        planned, utility = self.planned[job.id], self.index.utility(job)
        if not utility.present:
            return
        ordered = list(self.index.most_missed_first(job))
        options = [list(job.staying)]
        if job.live:
            rungs = utility.ladder(utility.present.device_type)
            options += [ordered[:size] for size, _ in reversed(rungs) if len(planned) < size < len(ordered)]
        value = self.value(job, planned)
        self.free.release(job, planned)
        self.free.book_frozen(frozen := job.kept_when_frozen if job.id in self.frozen else (), -1)
        stuck = [worker for worker in planned if not self.index.is_open(worker)]
        fitting = (
            each
            for each in options
            if len(each) <= job.max_workers
            and self.is_in_quota(job, each)
            and self.free.is_spare(job, [w for w in each if w not in stuck])
        )
        better = next((each for each in fitting if self.value(job, each) >= value), None)
        self.free.book(job, planned)
        if better:
            self.frozen.discard(job.id)
            self.assign(job, better)
        else:
            self.free.book_frozen(frozen)

    def keep_instead_of_replacing(self, job: Job) -> None:
        """A worker that was cut stays after all, if a new one is planned on its node and type of device."""
        planned = self.planned[job.id]
        if not job.staying or not planned or planned[-1].id:
            return
        kept, new = [w for w in planned if w.id], [w for w in planned if not w.id]
        self.assign(job, kept)
        for worker in (worker for worker in job.staying if worker not in kept):
            place = worker.node, self.index.type_under(worker)
            twins = [each for each in new if (each.node, self.index.type_under(each)) == place]
            twin = min(twins, key=lambda each: each.device_ids != worker.device_ids, default=None)
            if twin and self.free.is_spare(job, [worker]):
                rest = list(new)
                rest.remove(twin)
                is_apart = all(set(worker.device_ids).isdisjoint(each.device_ids) for each in rest)
                if is_apart and self.is_in_quota(job, [*kept, worker, *rest]):
                    kept, new = [*kept, worker], rest
        runs_on = job.live and job.staying[0] in kept and len(kept) >= job.floor
        is_whole = len(kept) == len(job.staying) and not new
        self.assign(job, kept + new if runs_on or is_whole else planned)

    def improve(
        self, job: Job, most: int, pools: Sequence[tuple[str, ...]], closed: Collection[str] = ()
    ) -> None:
        """Give the job the best shape of at most `most` workers that there is room for."""
        planned = self.planned[job.id]
        if job.staying and self._is_settled(job, dict.fromkeys(pools, most)):
            return
        limits = {}
        for pool in pools:
            limit = min(most, self.most_by_quota(job, pool), len(planned) + self.free.most_workers(job, pool))
            if limit >= job.min_workers:
                limits[pool] = limit
        if not limits or self._is_settled(job, limits):
            return
        best = self._best_change(job, limits, closed) if planned else self._best_start(job, limits, closed)
        if self.planned[job.id] != best.kept:
            self.assign(job, best.kept)
        if best.layout:
            self.add(job, best.layout, best.pool)
            # A share counts for more on a smaller device than was allowed for.
            if job.shares and self.quota_left(job.user) < -ROUNDING:
                self.assign(job, planned)

    def _best_start(self, job: Job, limits: _Limits, closed: Collection[str]) -> _Option:
        """Every start costs the same, so the fastest shape is the best, and no value is needed."""
        utility, best, fastest = self.index.utility(job), _Option([], {}, ()), math.inf
        for pool, limit in limits.items():
            if len(pool) > 1 and job.live and job.exact:
                continue  # a mix is for growth: its new chief could land on any of the types
            for size, seconds in reversed(utility.ladder(mix(pool))):
                if size > limit:
                    continue
                if seconds >= fastest:
                    break
                layout = self.free.find(job, size, pool, (), closed)
                if layout and (actual := self._step_seconds_with(job, [], layout, pool)) < fastest:
                    best, fastest = _Option([], layout, pool), actual
        return best

    def _best_change(self, job: Job, limits: _Limits, closed: Collection[str]) -> _Option:
        """It may leave the job with the workers of the last base that it tried."""
        planned, utility = self.planned[job.id], self.index.utility(job)
        best, best_value = _Option(planned, {}, ()), self.value(job, planned)
        for kept in self._bases(job):
            meanwhile = self._step_seconds(job, kept)
            near = list(dict.fromkeys(worker.node for worker in kept))
            own = set(map(self.index.type_under, kept)) if job.gpus else set()
            is_staged = False
            for pool in (pool for pool in limits if own.issubset(pool)):
                if len(pool) > 1 and not kept and job.live and (job.exact or planned[0].id):
                    continue  # as at a start, a mix is for growth
                for size, seconds in reversed(utility.ladder(mix(pool))):
                    if size > limits[pool]:
                        continue
                    if size <= len(kept) or utility.value_of_change(seconds, meanwhile) <= best_value:
                        break
                    if not is_staged:
                        self.assign(job, kept)
                        is_staged = True
                    if layout := self.free.find(job, size - len(kept), pool, near, closed):
                        actual = self._step_seconds_with(job, kept, layout, pool)
                        if (value := utility.value_of_change(actual, meanwhile)) > best_value:
                            best, best_value = _Option(kept, layout, pool), value
        return best

    def grow_towards_minimum(self, job: Job) -> None:
        """A live job that runs below its minimum takes what there is, without waiting for all of it."""
        planned = self.planned[job.id]
        if self.has_minimum(job):
            return
        pool = tuple(sorted(set(map(self.index.type_under, planned)))) if job.gpus else ()
        near = list(dict.fromkeys(worker.node for worker in planned))
        for size in range(min(job.min_workers, self.most_by_quota(job, pool)), len(planned), -1):
            if layout := self.free.find(job, size - len(planned), pool, near):
                self.add(job, layout, pool)
                if job.shares and self.quota_left(job.user) < -ROUNDING:
                    self.assign(job, planned)
                return

    def may_restart(self, job: Job) -> bool:
        """Of its own accord, or for the sake of packing. A live job needs measured speeds as a cause."""
        planned = self.planned[job.id]
        if not planned or not planned[0].id:
            return True
        has_cooled_down = self.index.now - job.sized_at >= _COOLDOWN_STARTS * job.start_seconds
        would_return = job.resumable and not self.index.cluster.users[job.user].revoked
        return would_return and has_cooled_down and bool(job.speeds.measured or not job.live)

    def value(self, job: Job, workers: Sequence[Worker]) -> float:
        utility = self.index.utility(job)
        if len(workers) < job.min_workers:
            return 0.0
        kept = [worker for worker in workers if worker.id]
        if len(kept) == len(workers) == len(job.staying):
            return utility.present_value
        return utility.value_of_change(self._step_seconds(job, workers), self._step_seconds(job, kept))

    def _is_settled(self, job: Job, limits: _Limits) -> bool:
        """Whether it runs in the fastest shape within these limits. Most jobs do, so this spares a search."""
        if not (job.staying and self.is_untouched(job)):
            return False
        utility = self.index.utility(job)
        if not (utility.present and utility.is_in_range):
            return False
        seconds = utility.step_seconds(utility.present)
        for pool, limit in limits.items():
            for size, other in utility.ladder(mix(pool)):
                if size <= limit and other < seconds:
                    return False
        return True

    def _step_seconds_with(
        self, job: Job, kept: list[Worker], layout: Layout, pool: tuple[str, ...]
    ) -> float:
        if len(pool) > 1:  # it depends on the types that it would get
            added = self.free.take(job, layout, pool)
            self.free.release(job, added)
            return self._step_seconds(job, kept + added)
        nodes = len(layout.keys() | [worker.node for worker in kept])
        return self.index.utility(job).step_seconds(Shape(mix(pool), len(kept) + sum(layout.values()), nodes))

    def _bases(self, job: Job) -> list[list[Worker]]:
        """What a new shape can build on: all workers that it keeps, all but strays, or none."""
        kept = [worker for worker in self.planned[job.id] if worker.id]
        bases = [kept] if kept and job.live else []
        if bases and job.speeds.measured:
            crowd, full = Counter(worker.node for worker in kept), self.index.utility(job).per_node
            core = [worker for worker in kept if worker.node == kept[0].node or crowd[worker.node] >= full]
            if job.floor <= len(core) < len(kept):
                bases.append(core)
        return [*bases, []] if self.may_restart(job) else bases

    def _step_seconds(self, job: Job, workers: Sequence[Worker]) -> float:
        return self.index.utility(job).step_seconds_on(workers) if workers else math.inf
