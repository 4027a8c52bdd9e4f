"""When each waiting job should start: the policy is run forward in time, as if no other job were submitted.

A job ends at its time limit, or sooner if its measured speed says so. One with neither never ends here.
"""

import math
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from elastrain_gpu_expander.allocation.fair_share import PATIENCE_SECONDS, TURN_SECONDS
from elastrain_gpu_expander.model.snapshot import Change, Job, Snapshot, Worker
from elastrain_gpu_expander.model.throughput import Shape, mix
from elastrain_gpu_expander.policy import decide
from elastrain_kit.forecasts import FORETOLD_PLACES, TOO_FAR_BACK

NO_KNOWN_END = "Its start is not known, since the jobs in its way have no time_limit or measured end."

_MOST_WORK = 60_000
"""In jobs that are decided on, over all decisions. It bounds a forecast to a second or two."""
_WORK_OF_A_DECISION = 20
_MOST_DECISIONS_AT_ONCE = 6


class Forecast(NamedTuple):
    start: float | None
    unknown: str = ""
    """Without a start, a sentence that says why."""


def foretell(cluster: Snapshot, changes: dict[str, Change], now: float) -> dict[str, Forecast]:
    """For the jobs at the head of the queue. `changes` is the decision that was made for now."""
    waiting = {name for name, change in changes.items() if 0 < change.queue_place <= FORETOLD_PLACES}
    if not waiting:
        return {}
    future, found = _Future(cluster, now), dict[str, Forecast]()
    while waiting and future.work < _MOST_WORK:
        for _ in range(_MOST_DECISIONS_AT_ONCE):
            started, has_changed = future.carry_out(changes)
            found |= dict.fromkeys(started & waiting, Forecast(future.now))
            waiting -= started
            if not (has_changed and waiting):
                break
            changes = future.decide()
        if waiting and not future.advance():
            return found | dict.fromkeys(waiting, Forecast(None, NO_KNOWN_END))
        if waiting:
            changes = future.decide()
    return found | dict.fromkeys(waiting, Forecast(None, TOO_FAR_BACK))


class _Future:
    """The cluster from now on. Workers stop and start here in no time."""

    def __init__(self, cluster: Snapshot, now: float) -> None:
        self._cluster, self.now, self.work = cluster, now, 0
        self._jobs = {job.id: job for job in cluster.jobs}
        self._type_of = {device.id: device.type for node in cluster.nodes for device in node.devices}
        self._worker_ids = count(-1, -1)
        self._frozen = {job.id: job.frozen for job in cluster.jobs if job.frozen}
        """Their host memory is taken from their nodes until they end."""

    def decide(self) -> dict[str, Change]:
        self.work += len(self._jobs) + _WORK_OF_A_DECISION
        return decide(replace(self._cluster, jobs=tuple(self._jobs.values())), self.now)

    def carry_out(self, changes: dict[str, Change]) -> tuple[set[str], bool]:
        """The jobs that get workers, and whether any devices came free."""
        started, has_freed = set(), False
        for name, job in self._jobs.items():
            change = changes.get(name)
            if change and change.claim != job.claim:
                job = replace(job, claim=change.claim)
            if (change and (change.stop or change.regrants)) or len(job.staying) < len(job.workers):
                job, has_freed = self._stopped(job, change or Change()), True
            if change and change.start:
                job = self._started(job, change)
                started.add(name)
            self._jobs[name] = job
        return started, has_freed

    def advance(self) -> bool:
        """To the next end of a job, or of a wait that the policy goes by. False if there is none."""
        running = [job for job in self._jobs.values() if job.workers]
        ends = {job.id: self._seconds_left(job) for job in running}
        seconds = min([math.inf, *ends.values()])
        if any(job.resumable or len(job.workers) > job.min_workers for job in running):
            claimants = (job for job in self._jobs.values() if job.claim and not job.workers)
            timers = [job.waiting_since + PATIENCE_SECONDS for job in claimants]
            timers += [job.held_since + TURN_SECONDS for job in running if job.resumable]
            timers += [
                job.waiting_since + TURN_SECONDS
                for job in self._jobs.values()
                if job.resumable and job.device_seconds and not job.workers
            ]
            seconds = min([seconds, *(at - self.now + 1e-3 for at in timers if at > self.now)])
        if seconds == math.inf:
            return False
        self.now += seconds
        for job in running:
            if ends[job.id] <= seconds:
                del self._jobs[job.id]
                self._book_frozen(self._frozen.pop(job.id, ()), -1)
            else:
                self._jobs[job.id] = self._after(job, seconds)
        return True

    def _stopped(self, job: Job, change: Change) -> Job:
        grants = {each.worker_id: each.grant_bytes for each in change.regrants}
        grants |= {worker.id: worker.next_grant_bytes for worker in job.workers if worker.next_grant_bytes}
        kept = tuple(
            Worker(w.id, w.node, w.device_ids, False, grants[w.id], True) if w.id in grants else w
            for w in job.workers
            if w.id in grants or not (w.stopping or w.id in change.stop)
        )
        if kept and kept[0].id == job.workers[0].id and (job.live or len(kept) == len(job.workers)):
            return replace(job, workers=kept)
        frozen = job.kept_when_frozen if change.freezes else ()
        job = replace(job, workers=(), data_workers=(), other_types=(), waiting_since=self.now)
        if frozen:
            self._book_frozen(self._frozen.get(job.id, ()), -1)
            self._book_frozen(frozen, 1)
            self._frozen[job.id] = places = tuple(replace(worker, id=0) for worker in frozen)
            size = len(places)
            return replace(job, frozen=places, min_workers=size, max_workers=size, memory_bytes=0)
        return replace(
            job, max_workers=job.max_workers * job.resumable, device_seconds=job.device_seconds or 1.0
        )

    def _book_frozen(self, workers: tuple[Worker, ...], times: int) -> None:
        for worker in workers:
            nodes = tuple(
                replace(node, memory_bytes=max(node.memory_bytes - times * worker.frozen_bytes, 1))
                if node.name == worker.node and node.memory_bytes
                else node
                for node in self._cluster.nodes
            )
            self._cluster = replace(self._cluster, nodes=nodes)

    def _started(self, job: Job, change: Change) -> Job:
        added = tuple(
            Worker(
                next(self._worker_ids), p.node, tuple(d.id for d in p.devices), False, p.grant_bytes, p.shared
            )
            for p in change.start
        )
        since = job.held_since if job.workers else self.now
        return replace(job, workers=job.workers + added, frozen=(), held_since=since, sized_at=self.now)

    def _after(self, job: Job, seconds: float) -> Job:
        steps = seconds / pace if (pace := self._step_seconds(job)) else 0.0
        return replace(
            job,
            steps_done=job.steps_done + steps,
            steps_left=job.steps_left and job.steps_left - steps,
            seconds_allowed=job.seconds_allowed and job.seconds_allowed - seconds,
            device_seconds=job.device_seconds + seconds * len(job.workers) * job.gpus,
        )

    def _seconds_left(self, job: Job) -> float:
        """What a script does after its last fit call is not known."""
        limit = math.inf if job.seconds_allowed is None else job.seconds_allowed
        pace = self._step_seconds(job)
        return min(limit, job.steps_left * pace) if job.steps_left and pace else limit

    def _step_seconds(self, job: Job) -> float:
        if not job.speeds.measured:
            return job.step_seconds
        types = mix(self._type_of.get(each, "") for worker in job.workers for each in worker.device_ids)
        shape = Shape(types, len(job.workers), len({worker.node for worker in job.workers}))
        return job.speeds.step_seconds(shape, job.logical_workers if job.live and not job.speeds.sizes else 0)
