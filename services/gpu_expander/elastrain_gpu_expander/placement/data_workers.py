"""Data workers get the CPUs that trainers leave: minimums first, then where they free the most GPU time."""

from collections import Counter
from collections.abc import Sequence

from elastrain_gpu_expander.model.snapshot import Change, Job
from elastrain_gpu_expander.placement.plan import Plan

# A CPU changes hands only for this many times the gain, since waits are noisy and lag behind each change.
_HOLDERS_EDGE = 2.0
_LONGEST_WAIT = 0.95


def allocate(plan: Plan, changes: dict[str, Change]) -> None:
    """Add the starts and stops of data workers to `changes`, whose trainers are in the occupancy."""
    index = plan.index
    jobs = [job for job in index.jobs if job.data_workers or job.most_data_workers]
    if not jobs:
        return
    allocator = _Allocator(plan)
    claims = []
    for job in jobs:
        planned = plan.planned[job.id]
        if planned and planned[0].id:
            devices = index.portion_of(planned)
            most = min(job.most_data_workers, allocator.cpus_open_to(job))
            claims += [(_rank(job, number, devices), job) for number in range(1, most + 1)]
    ranked = [job for _, job in sorted(claims, key=lambda claim: claim[0])]
    cut_off = allocator.spare.total()
    allocator.serve(ranked[:cut_off])
    allocator.serve(ranked[cut_off:])  # with what a pinned job could not reach
    for job in jobs:
        change = changes[job.id]
        change.stop_data_workers = [w.id for w in job.staying_data_workers if w.id not in allocator.kept]
        # One that is moved starts anew once it is gone, so that the job never has more than it asked for.
        for node in allocator.added.get(job.id, [])[: max(job.most_data_workers - len(job.data_workers), 0)]:
            if index.occupancy.cpus[node] < plan.free.nodes[node].cpus:
                index.occupancy.cpus[node] += 1
                change.start_data_workers.append(node)


def _rank(job: Job, number: int, devices: float) -> tuple[int, float, float]:
    """Of the job's claim to a `number`th data worker. The lowest is served first."""
    is_held = number <= len(job.staying_data_workers)
    if number <= job.min_data_workers:
        return 0, not is_held, number
    # With n data workers, n + 1 processes share the input, and a second of compute takes `load` / (n + 1).
    # Unlike the wait itself, `load` stays the same as workers come and go.
    load = (len(job.staying_data_workers) + 1) / (1 - min(job.wait_fraction, _LONGEST_WAIT))
    saved = (max(load / number, 1) - max(load / (number + 1), 1)) * (_HOLDERS_EDGE if is_held else 1)
    return 1, -saved * devices, -saved - is_held


class _Allocator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.spare = Counter(plan.free.cpus)
        for job in plan.index.cluster.jobs:
            if not job.max_workers:  # it is ending, and takes no change
                self.spare.subtract(worker.node for worker in job.staying_data_workers)
        self.spare = +self.spare
        self.kept: set[int] = set()
        self.added: dict[str, list[str]] = {}
        self._coming: Counter[str] = Counter()

    def cpus_open_to(self, job: Job) -> int:
        return self.spare[job.pinned_node] if job.pinned_node else job.most_data_workers

    def serve(self, claims: Sequence[Job]) -> None:
        """One data worker for each claim. Those that exist come first, so that none is moved for nothing."""
        for job in [job for job in claims if not self._keep_one(job)]:
            nodes = [node for node in self.spare if job.may_use(node)]
            if nodes:
                self._add_one(job, nodes)

    def _keep_one(self, job: Job) -> bool:
        for worker in job.staying_data_workers:
            if worker.id not in self.kept and worker.node in self.spare:
                self.kept.add(worker.id)
                self._use(worker.node)
                return True
        return False

    def _add_one(self, job: Job, nodes: list[str]) -> None:
        """Where a CPU is free now; then beside its trainers, to save the network; then the emptiest."""
        room, held = self._plan.free, self._plan.index.occupancy.cpus
        own = {worker.node for worker in self._plan.planned[job.id]}
        node = max(
            nodes, key=lambda n: (held[n] + self._coming[n] < room.nodes[n].cpus, n in own, self.spare[n])
        )
        self.added.setdefault(job.id, []).append(node)
        self._coming[node] += 1
        self._use(node)

    def _use(self, node: str) -> None:
        self.spare[node] -= 1
        if not self.spare[node]:
            del self.spare[node]
