"""Published schedulers, as Qiao et al. (OSDI 2021) ran them. Each may stop and start a job in one change."""

import heapq
import math

from elastrain_gpu_expander.model.snapshot import Change, Job, Placement, Snapshot
from elastrain_gpu_expander.model.throughput import Shape

_DEMOTION_GPU_SECONDS = 16 * 3600


def fifo(cluster: Snapshot, now: float) -> dict[str, Change]:
    """Rigid sizes, strictly in the order of arrival."""
    left, sizes = _capacity(cluster), {}
    for job in cluster.jobs:
        left -= job.min_workers
        sizes[job.id] = job.min_workers if left >= 0 else 0
    return _resize(cluster, sizes)


class Tiresias:
    """Rigid sizes, in two queues by the service had so far (Gu et al., NSDI 2019)."""

    def __init__(self) -> None:
        self._queues: tuple[list[str], list[str]] = ([], [])

    def __call__(self, cluster: Snapshot, now: float) -> dict[str, Change]:
        jobs = {job.id: job for job in cluster.jobs}
        upper, lower = ([name for name in queue if name in jobs] for queue in self._queues)
        queued = {*upper, *lower}
        upper += [name for name in jobs if name not in queued]
        lower += [name for name in upper if jobs[name].device_seconds >= _DEMOTION_GPU_SECONDS]
        upper = [name for name in upper if jobs[name].device_seconds < _DEMOTION_GPU_SECONDS]
        left, sizes = _capacity(cluster), {}
        for name in upper + lower:
            sizes[name] = jobs[name].min_workers if jobs[name].min_workers <= left else 0
            left -= sizes[name]
        self._queues = upper, lower
        return _resize(cluster, sizes)


class Optimus:
    """One GPU each, then each further one to the largest drop in time left (Peng et al., EuroSys 2018)."""

    def __init__(self, total_steps: dict[str, float]) -> None:
        self._total_steps = total_steps

    def __call__(self, cluster: Snapshot, now: float) -> dict[str, Change]:
        left, sizes = _capacity(cluster), {}
        for job in cluster.jobs:
            sizes[job.id] = job.min_workers if job.min_workers <= left else 0
            left -= sizes[job.id]
        running = [(n, job) for n, job in enumerate(cluster.jobs) if sizes[job.id]]
        steps = [(*self._next_step(cluster, job, sizes[job.id]), n) for n, job in running]
        heapq.heapify(steps)
        while steps and steps[0][0] < 0:
            _, size, n = heapq.heappop(steps)
            job = cluster.jobs[n]
            if size - sizes[job.id] <= left:
                left -= size - sizes[job.id]
                sizes[job.id] = size
                heapq.heappush(steps, (*self._next_step(cluster, job, size), n))
        return _resize(cluster, dict(sorted(sizes.items(), key=lambda item: item[1])))

    def _next_step(self, cluster: Snapshot, job: Job, size: int) -> tuple[float, int]:
        """The change in time left for each added GPU, and the next size that is allowed."""
        larger = next((n for n in range(size + 1, job.max_workers + 1) if n in job.speeds.sizes), size)
        devices = cluster.nodes[0].devices
        before, after = (
            job.speeds.step_seconds(Shape(devices[0].type, n, math.ceil(n / len(devices))), 0)
            for n in (size, larger)
        )
        return (self._total_steps[job.id] - job.steps_done) * (after - before) / max(larger - size, 1), larger


def _capacity(cluster: Snapshot) -> int:
    return sum(len(node.devices) for node in cluster.nodes)


def _resize(cluster: Snapshot, sizes: dict[str, int]) -> dict[str, Change]:
    """A job whose size changes is placed anew, in the order of `sizes`, on the emptiest nodes first."""
    jobs = {job.id: job for job in cluster.jobs}
    changed = [name for name, size in sizes.items() if size != len(jobs[name].workers)]
    if not changed:
        return {}
    kept = {w.device_ids[0] for job in cluster.jobs if sizes[job.id] == len(job.workers) for w in job.workers}
    free = {node.name: [d for d in node.devices if d.id not in kept] for node in cluster.nodes}
    changes = {name: Change(stop=[worker.id for worker in jobs[name].workers]) for name in changed}
    for name, change in changes.items():
        while missing := sizes[name] - len(change.start):
            node = max(free, key=lambda node: len(free[node]))
            change.start += [Placement(node, (device,)) for device in free[node][:missing]]
            del free[node][:missing]
    return changes
