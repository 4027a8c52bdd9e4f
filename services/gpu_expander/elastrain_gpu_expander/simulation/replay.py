"""The simulated cluster: it keeps the time, shows a policy snapshots, and carries out its changes."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence

from elastrain.base.errors import ElastrainError, InvalidInputError
from elastrain_gpu_expander.model.snapshot import Change, Node, Snapshot, User, Worker
from elastrain_gpu_expander.model.throughput import Speeds
from elastrain_gpu_expander.simulation.rules import Rules
from elastrain_gpu_expander.simulation.run import Run
from elastrain_gpu_expander.simulation.trace import TraceJob
from elastrain_kit import recent_use

Policy = Callable[[Snapshot, float], dict[str, Change]]

_MOST_DECISIONS_AT_ONCE = 20


def replay(
    jobs: Sequence[TraceJob], nodes: Sequence[Node], policy: Policy, rules: Rules, *, rigid: bool
) -> list[Run]:
    """Every job's run, to its end. `rigid` jobs run only at the size that the trace gives."""
    capacity = sum(len(node.devices) for node in nodes)
    profiles = {id(job.profile): job.profile.step_seconds for job in jobs}
    truths = {key: Speeds(rows, {shape.workers for shape in rows}) for key, rows in profiles.items()}
    runs = [
        Run(job, truth := truths[id(job.profile)], _sizes(job, truth, capacity, rigid), rules) for job in jobs
    ]
    _Cluster(runs, nodes, policy, rules).run()
    return runs


def _sizes(job: TraceJob, truth: Speeds, capacity: int, rigid: bool) -> list[int]:
    if rigid and job.rigid_size not in truth.sizes:
        raise InvalidInputError(
            f"{job.place}: num_replicas: the profile has no row for {job.rigid_size} GPUs. "
            f"Choose from {', '.join(map(str, sorted(truth.sizes)[:20]))}."
        )
    sizes = [job.rigid_size] if rigid else sorted(truth.sizes)
    if sizes[0] > capacity:
        raise InvalidInputError(
            f"{job.place}: {job.name} needs {sizes[0]} GPUs, but the cluster has {capacity}. Raise --nodes."
        )
    return [size for size in sizes if size <= capacity]


class _Cluster:
    def __init__(self, runs: list[Run], nodes: Sequence[Node], policy: Policy, rules: Rules) -> None:
        self._coming = deque(sorted(runs, key=lambda run: run.trace.submit_seconds))
        self._active: dict[str, Run] = {}
        self._nodes, self._policy, self._rules = tuple(nodes), policy, rules
        self._type_of = {device.id: device.type for node in nodes for device in node.devices}
        self._recent = {run.trace.user: 0.0 for run in runs}
        self._worker_ids = itertools.count(1)
        self._now = 0.0

    def run(self) -> None:
        period, next_round = self._rules.round_seconds, 0.0
        while self._coming or self._active:
            arrival = self._coming[0].trace.submit_seconds if self._coming else math.inf
            if not self._active:
                next_round = max(next_round, math.ceil(arrival / period) * period)
            self._advance(min(arrival, next_round, *(run.next_event() for run in self._active.values())))
            is_round = self._now >= next_round
            next_round += period * is_round
            if self._active and (is_round or self._rules.live):
                self._schedule()

    def _advance(self, to: float) -> None:
        held: Counter[str] = Counter()
        for name, run in list(self._active.items()):
            held[run.trace.user] += len(run.workers)
            run.advance(to)
            if run.end_seconds <= to:
                del self._active[name]
        for user, recent in self._recent.items():
            self._recent[user] = recent_use.after_holding(recent, held[user], to - self._now)
        self._now = to
        while self._coming and self._coming[0].trace.submit_seconds <= to:
            run = self._coming.popleft()
            self._active[run.trace.name] = run

    def _schedule(self) -> None:
        """As in the service, a device that comes free is a cause to decide again."""
        users = {name: User(recent_devices=recent) for name, recent in self._recent.items()}
        for _ in range(_MOST_DECISIONS_AT_ONCE):
            jobs = tuple(run.as_job() for run in self._active.values())
            changes = self._policy(Snapshot(users, self._nodes, jobs), self._now)
            for name, change in changes.items():
                self._active[name].claim = change.claim
                if change.stop:
                    self._active[name].stop(change.stop)
            if any(change.start for change in changes.values()):
                self._start(changes)
            if not any(change.stop for change in changes.values()):
                break
        if not any(run.workers for run in self._active.values()):
            raise ElastrainError(
                f"The policy leaves the cluster idle while {next(iter(self._active))} waits."
            )

    def _start(self, changes: dict[str, Change]) -> None:
        held = {worker.device_ids[0] for run in self._active.values() for worker in run.workers}
        for name, change in changes.items():
            for placement in change.start:
                device = placement.devices[0].id
                if device in held:
                    raise ElastrainError(f"The policy gave {name} the device {device}, which is taken.")
                held.add(device)
                worker = Worker(next(self._worker_ids), placement.node, (device,))
                self._active[name].start(worker, self._type_of[device])
