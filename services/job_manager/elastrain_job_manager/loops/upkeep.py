"""What time changes: silent nodes, recent use, time limits, idle jobs and jobs that follow others."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from elastrain.base.errors import ElastrainError
from elastrain.base.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager.domain import exits, late_joiners, late_results, lifecycle
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord, WorkerState, staying
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.loops.idle_time import IdleTime
from elastrain_job_manager.store import pipelines
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction
from elastrain_kit import recent_use

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_LONGEST_ROUND_SECONDS = 10.0  # a longer one means that the job manager stood still
_USE_SAMPLE_SECONDS = 5.0
_COUNT_EVERY_SECONDS = 10.0
_RESERVATION_SECONDS = 15.0  # for a script to reach fit, before others may have its idle devices
_MORE_TIMEOUTS_FOR_UNSAVED_WORK = 2


class Liveness:
    """When each online node was last heard from. It is not stored, so a restart gives each a full timeout."""

    def __init__(self, online_nodes: Iterable[str], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        # Two heartbeats must pass before a node starts to probe, at 0.4 of the timeout. A probe wins its
        # workers time that is not counted here.
        self.heartbeat_seconds = min(timeout_seconds / 6, 5.0)
        self._heard = dict.fromkeys(online_nodes, time.monotonic())

    def heard_from(self, node: str) -> bool:
        """True if the node had been given up."""
        was_lost = node not in self._heard
        self._heard[node] = time.monotonic()
        return was_lost

    def forget(self, node: str) -> None:
        self._heard.pop(node, None)

    def excuse(self, seconds: float) -> None:
        """The job manager itself stood still for this long, as when a laptop sleeps."""
        self._heard = {node: heard + seconds for node, heard in self._heard.items()}

    def excuse_all(self) -> None:
        self._heard = dict.fromkeys(self._heard, time.monotonic())

    def give_up_on_silent_nodes(self) -> list[str]:
        silent = [
            node for node, heard in self._heard.items() if time.monotonic() - heard > self.timeout_seconds
        ]
        for node in silent:
            del self._heard[node]
        return silent


class Stopwatches:
    """How long each of some things has lasted, in rounds of upkeep. No change of the date affects them."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}

    def advance(self, running: Iterable[int], seconds: float) -> dict[int, float]:
        """Returns those that have stopped."""
        before = self.seconds
        self.seconds = {key: before.pop(key) + seconds if key in before else 0.0 for key in running}
        return before


def lose_workers(
    tx: Transaction, node: str, is_lost: Callable[[WorkerRecord], bool] = lambda _: True
) -> None:
    for job in tx.jobs_on(node):
        with tx.changing(job):
            _lose(job, [worker for worker in job.everyone if worker.node == node and is_lost(worker)], tx.now)


def _lose(job: JobRecord, workers: list[WorkerRecord], now: float) -> None:
    for worker in workers:
        if worker in job.everyone:  # losing a chief can release the job's reserved workers
            late_results.fell_silent(job, worker)
            exits.worker_ended(job, worker, WorkerExit(lost=True), "", now)


def expect_results(tx: Transaction, node: str) -> None:
    """Of a node that is back."""
    for job in tx.jobs_by_id(tx.awaited_on(node)):
        with tx.changing(job):
            late_results.node_is_back(job, node)


async def keep_up(database: Database, liveness: Liveness, samples: Samples, idle_seconds: float) -> None:
    upkeep, last_round = _Upkeep(database, liveness.timeout_seconds, samples, idle_seconds), time.monotonic()
    while True:
        began = time.monotonic()
        await asyncio.sleep(_ROUND_SECONDS)
        liveness.excuse(time.monotonic() - began - _ROUND_SECONDS)
        silent: list[str] = []
        try:
            jobs = await database.scheduled_jobs()
            passed, last_round = min(time.monotonic() - last_round, _LONGEST_ROUND_SECONDS), time.monotonic()
            # No wait between this and the write, or a node that returns in between would stay offline.
            silent = liveness.give_up_on_silent_nodes()
            await upkeep.make_a_round(jobs, silent, passed)
        except Exception as error:
            log.error("Upkeep failed: %s", error, exc_info=not isinstance(error, ElastrainError))
            liveness.excuse_all()  # nodes cannot be heard while the database is away
            upkeep.excuse_silence()
            for node in silent:
                liveness.heard_from(node)  # so that it falls silent again, and is not left online for good


class _Upkeep:
    def __init__(
        self, database: Database, timeout_seconds: float, samples: Samples, idle_seconds: float
    ) -> None:
        self._database, self._samples = database, samples
        self._timeout_seconds, self._idle_seconds = timeout_seconds, idle_seconds
        self._uncounted = Stopwatches()  # by job: time against its limit that is not stored yet
        self._before_fit = Stopwatches()  # by chief
        self._silence = Stopwatches()  # by worker
        self._joining = Stopwatches()  # by worker
        self._idle_time = IdleTime(samples, idle_seconds)

    def excuse_silence(self) -> None:
        self._silence = Stopwatches()

    async def make_a_round(self, jobs: list[JobRecord], silent: list[str], passed_seconds: float) -> None:
        holding = [job for job in jobs if job.held_since or job.frozen_workers]
        followers = [job for job in jobs if job.follows_others and job.state == State.QUEUED]
        counted = self._time_to_count(holding, passed_seconds)
        self._before_fit.advance(
            [job.chief.id for job in holding if job.chief and _reserves_for_a_fit(job)], passed_seconds
        )
        self._silence.advance([w.id for job in holding for w in job.everyone if w.is_awaited], passed_seconds)
        self._joining.advance([w.id for job in holding for w in late_joiners.joining(job)], passed_seconds)

        def tend(tx: Transaction) -> None:
            _give_up_nodes(tx, silent, self._timeout_seconds)
            _sample_use(tx, holding)
            self._idle_time.record(tx, holding)
            tx.count_against_time_limits(counted)
            states = tx.states_of(job_id for job in followers for job_id in job.spec.after)
            due = [job for job in holding if self._is_due(job, counted.get(job.id, 0.0))]
            due += [job for job in followers if lifecycle.has_news_of_earlier_jobs(job, states)]
            for job in tx.jobs_by_id({job.id for job in due}):
                with tx.changing(job):
                    self._tend(job, tx.now)
                    pipelines.follow_earlier_jobs(tx, job)

        await self._database.write(tend)

    def _time_to_count(self, holding: list[JobRecord], passed_seconds: float) -> dict[int, float]:
        limited = {job.id: job for job in holding if job.spec.HasField("time_limit") and staying(job.workers)}
        counted = self._uncounted.advance(limited, passed_seconds)
        for job_id, seconds in self._uncounted.seconds.items():
            if seconds >= _COUNT_EVERY_SECONDS or lifecycle.is_past_time_limit(limited[job_id], seconds):
                counted[job_id], self._uncounted.seconds[job_id] = seconds, 0.0
        return counted

    def _is_due(self, job: JobRecord, counted_seconds: float) -> bool:
        return (
            lifecycle.is_past_time_limit(job, counted_seconds)
            or _idleness_turns(job, self._samples, self._idle_seconds)
            or self._reaches_no_fit(job)
            or bool(self._given_up(job))
            or bool(late_joiners.overdue(job, self._joining.seconds))
        )

    def _tend(self, job: JobRecord, now: float) -> None:
        if _idleness_turns(job, self._samples, self._idle_seconds):
            _turn_idle_flag(job, _idle_for(job, self._samples) or 0.0, now)
        if self._reaches_no_fit(job):
            lifecycle.keep_only_chief(job, now)
        late_joiners.release(job, self._joining.seconds, now)
        lifecycle.enforce_time_limit(job, now)
        _lose(job, self._given_up(job), now)

    def _reaches_no_fit(self, job: JobRecord) -> bool:
        waited = self._before_fit.seconds.get(job.chief.id, 0.0) if job.chief else 0.0
        return waited >= _RESERVATION_SECONDS and _reserves_for_a_fit(job)

    def _given_up(self, job: JobRecord) -> list[WorkerRecord]:
        patience = _MORE_TIMEOUTS_FOR_UNSAVED_WORK * self._timeout_seconds
        if job.state == State.PAUSED:  # it is frozen, and nothing waits for it
            patience = math.inf
        return [
            worker
            for worker in job.everyone
            if worker.is_awaited
            and (
                self._silence.seconds.get(worker.id, 0.0) >= patience
                or not late_results.is_worth_waiting_for(job, worker)
            )
        ]


def _reserves_for_a_fit(job: JobRecord) -> bool:
    has_started = job.chief is not None and job.chief.state == WorkerState.RUNNING
    return (
        has_started
        and any(worker.state == WorkerState.RESERVED for worker in job.workers)
        and not job.reached_fit
    )


def _give_up_nodes(tx: Transaction, silent_nodes: list[str], timeout_seconds: float) -> None:
    for node in [node for node in map(tx.node, silent_nodes) if node and node.online]:
        tx.save_node(replace(node, online=False))
        tx.add_event(
            Event.TYPE_NODE_LOST, f"{node.name} has been silent for {format_duration(timeout_seconds)}."
        )
        for job in tx.jobs_by_id({job.id for job in tx.jobs_on(node.name)} | tx.awaited_on(node.name).keys()):
            with tx.changing(job):
                late_results.node_is_silent(job, node.name, tx.now)
                for worker in [worker for worker in job.everyone if worker.node == node.name]:
                    if late_results.is_worth_waiting_for(job, worker):
                        late_results.fell_silent(job, worker)
                    else:
                        _lose(job, [worker], tx.now)


def _idleness_turns(job: JobRecord, samples: Samples, idle_seconds: float) -> bool:
    idle_for = _idle_for(job, samples)
    return idle_for is not None and (idle_for >= idle_seconds) == (job.idle_since is None)


def _idle_for(job: JobRecord, samples: Samples) -> float | None:
    """Since any of its devices was last used. None while that is not known."""
    running = [worker for worker in job.workers if worker.state == WorkerState.RUNNING]
    seen = [samples.of_worker(worker.id, device_id) for worker in running for device_id in worker.device_ids]
    return min(each.idle_seconds for each in seen if each) if seen and all(seen) else None


def _turn_idle_flag(job: JobRecord, idle_for: float, now: float) -> None:
    if job.idle_since is None:
        job.idle_since = now - idle_for
        job.announce(Event.TYPE_JOB_IDLE, f"It has not used its devices for {format_duration(idle_for)}.")
    else:
        job.idle_since = None
        job.announce(Event.TYPE_JOB_CHANGED, "It uses its devices again.")


def _sample_use(tx: Transaction, jobs: list[JobRecord]) -> None:
    held: defaultdict[str, float] = defaultdict(float)
    for job in jobs:
        if not job.pinned_node:
            held[job.user] += sum(worker.devices_held for worker in job.workers)
    for user in tx.users():
        seconds = tx.now - user.recent_at
        # An idle user is written seldom, so a long gap was idle but for its end.
        if seconds < 0:  # the clock was set back
            tx.save_recent_use(user.name, user.recent_devices)
        elif seconds >= (_USE_SAMPLE_SECONDS if held[user.name] else 600):
            busy = min(seconds, 2 * _USE_SAMPLE_SECONDS)
            recent = recent_use.after_holding(user.recent_devices, 0, seconds - busy)
            recent = recent_use.after_holding(recent, held[user.name], busy)
            tx.save_recent_use(user.name, recent)
