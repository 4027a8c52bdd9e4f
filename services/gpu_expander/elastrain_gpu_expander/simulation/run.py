"""One simulated job: the workers that it holds, its progress, and what the scheduler is told of it."""

import math
from dataclasses import replace
from statistics import harmonic_mean
from typing import NamedTuple

from elastrain_gpu_expander.model.snapshot import Job, Worker
from elastrain_gpu_expander.model.throughput import Shape, Speeds, mix
from elastrain_gpu_expander.simulation.rules import Rules
from elastrain_gpu_expander.simulation.trace import TraceJob


class Span(NamedTuple):
    device_id: str
    start_seconds: float
    end_seconds: float


class Run:
    def __init__(self, trace: TraceJob, truth: Speeds, sizes: list[int], rules: Rules) -> None:
        """`sizes` are those at which it may run, rising."""
        self.trace, self.truth = trace, truth
        self._sizes, self._rules = sizes, rules
        self._known = truth if rules.speeds_given else Speeds({}, truth.sizes)
        self.workers: list[Worker] = []
        self.spans: list[Span] = []
        self.resizes = 0
        self.claim = 0
        self.end_seconds = math.inf
        self._types: dict[int, str] = {}
        self._started_at: dict[int, float] = {}
        self._gone_at: dict[int, float] = {}
        self._members: list[Worker] = []
        self._has_trained = False
        self._shape: Shape | None = None
        self._step_seconds = math.inf
        self._trains_from = math.inf
        self._steps_done = self._device_seconds = self._held_since = self._sized_at = 0.0
        self._now = self._waiting_since = trace.submit_seconds

    def as_job(self) -> Job:
        rules, low = self._rules, self._sizes[0]
        can_grow = self._has_trained or not rules.live  # a live job shows that it can grow by reaching fit
        knows_length = rules.lengths_known and self._has_trained
        return Job(
            id=self.trace.name,
            user=self.trace.user,
            min_workers=low,
            max_workers=self._sizes[-1] if can_grow else low,
            logical_workers=self._sizes[-1],
            live=rules.live,
            resumable=self._has_trained or not rules.live,
            exact=False,
            workers=tuple(self.workers),
            speeds=self._known,
            steps_done=self._steps_done,
            steps_left=self.trace.profile.total_steps - self._steps_done if knows_length else None,
            device_seconds=self._device_seconds,
            start_seconds=rules.start_seconds,
            pause_seconds=rules.pause_seconds,
            submitted_at=self.trace.submit_seconds,
            waiting_since=self._waiting_since,
            claim=self.claim,
            held_since=self._held_since,
            sized_at=self._sized_at,
        )

    def start(self, worker: Worker, device_type: str) -> None:
        if not self.workers:
            self._held_since = self._now
        self.workers.append(worker)
        self._types[worker.id] = device_type
        self._started_at[worker.id] = self._sized_at = self._now

    def stop(self, worker_ids: list[int]) -> None:
        stops_all = not self._rules.live or self.workers[0].id in worker_ids
        for index, worker in enumerate(self.workers):
            if (stops_all or worker.id in worker_ids) and not worker.stopping:
                self.workers[index] = replace(worker, stopping=True)
                self._gone_at[worker.id] = self._now + self._rules.pause_seconds * self._rules.live
        self._settle()

    def next_event(self) -> float:
        """When a worker next joins or leaves, a speed is first measured, or the job ends."""
        times = [self._finish_time(), self._measure_time(), *self._gone_at.values()]
        if len(self._members) < len(self.workers):
            times += [at for worker in self.workers if (at := self._ready_at(worker)) > self._now]
        return min(times)

    def advance(self, to: float) -> None:
        """`to` must not lie beyond the next event."""
        is_event = to >= self.next_event()
        is_done, is_measured = to >= self._finish_time(), to >= self._measure_time()
        self._steps_done += max(to - max(self._now, self._trains_from), 0) / self._step_seconds
        self._device_seconds += len(self.workers) * (to - self._now)
        self._now = to
        if is_measured and self._shape:
            self._known = Speeds({**self._known.measured, self._shape: self._step_seconds}, self.truth.sizes)
        if is_done:
            self.end_seconds = to
            self._gone_at = {worker.id: to for worker in self.workers}
        if is_event:
            self._settle()

    def _settle(self) -> None:
        for worker in [
            worker for worker in self.workers if self._gone_at.get(worker.id, math.inf) <= self._now
        ]:
            self.workers.remove(worker)
            del self._gone_at[worker.id]
            self.spans.append(Span(worker.device_ids[0], self._started_at.pop(worker.id), self._now))
            if not self.workers:
                self._waiting_since = self._now
        members = [w for w in self.workers if not w.stopping and self._ready_at(w) <= self._now]
        if members == self._members:
            return
        self._trains_from = self._now + self._rules.pause_seconds * bool(self._members)
        self._members, self._shape, self._step_seconds = members, None, math.inf
        if members:
            self.resizes += self._has_trained
            self._has_trained = True
            types, nodes = {self._types[w.id] for w in members}, len({w.node for w in members})
            self._shape = Shape(mix(types), len(members), nodes)
            # On the way between two sizes, only as many train as the profile has a row for.
            size = max((size for size in self.truth.sizes if size <= len(members)), default=0)
            if size:
                shapes = (Shape(self._types[w.id], size, min(nodes, size)) for w in members[:size])
                paces = [self.truth.step_seconds(shape, 0) for shape in shapes]
                # A live job shares its batch by speed. Any other waits for its slowest worker.
                self._step_seconds = (
                    harmonic_mean(paces) if self._rules.live and len(types) > 1 else max(paces)
                )

    def _ready_at(self, worker: Worker) -> float:
        started, seconds = self._started_at[worker.id], self._rules.start_seconds
        if self._rules.live and worker is not self.workers[0]:  # it starts once the chief has reached fit
            started = max(started, self._held_since + seconds)
        return started + seconds

    def _finish_time(self) -> float:
        if self._step_seconds == math.inf:
            return math.inf
        steps_left = max(self.trace.profile.total_steps - self._steps_done, 0)
        return max(self._now, self._trains_from) + steps_left * self._step_seconds

    def _measure_time(self) -> float:
        if self._rules.speeds_given or self._step_seconds == math.inf or self._shape in self._known.measured:
            return math.inf
        return self._trains_from + max(self._rules.measure_seconds, self._step_seconds)
