"""What time changes: silent nodes, recent use, time limits, idle jobs and jobs that follow others."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from elastrain import recent_use
from elastrain.errors import ElastrainError
from elastrain.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager import exits, lifecycle
from elastrain_job_manager.records import JobRecord, State, WorkerRecord, WorkerState
from elastrain_job_manager.samples import Samples
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.transaction import Transaction

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_USE_SAMPLE_SECONDS = 5.0


class Liveness:
    """When each online node was last heard from. It is not stored, so a restart gives each a full timeout."""

    def __init__(self, online_nodes: Iterable[str], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.heartbeat_seconds = min(timeout_seconds / 4, 5.0)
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


def lose_workers(
    tx: Transaction, node: str, is_lost: Callable[[WorkerRecord], bool] = lambda _: True
) -> None:
    for job in tx.jobs_on(node):
        with tx.changing(job):
            for worker in job.everyone:
                # Losing a chief can release the job's reserved workers, so look again each time.
                if worker in job.everyone and worker.node == node and is_lost(worker):
                    exits.worker_ended(job, worker, WorkerExit(lost=True), "", tx.now)


async def keep_up(database: Database, liveness: Liveness, samples: Samples, idle_seconds: float) -> None:
    while True:
        began = time.monotonic()
        await asyncio.sleep(_ROUND_SECONDS)
        liveness.excuse(time.monotonic() - began - _ROUND_SECONDS)
        silent: list[str] = []
        try:
            jobs = await database.scheduled_jobs()
            # No wait between this and the write, or a node that returns in between would stay offline.
            silent = liveness.give_up_on_silent_nodes()
            await _round(database, jobs, silent, liveness.timeout_seconds, samples, idle_seconds)
        except Exception as error:
            log.error("Upkeep failed: %s", error, exc_info=not isinstance(error, ElastrainError))
            liveness.excuse_all()  # nodes cannot be heard while the database is away
            for node in silent:
                liveness.heard_from(node)  # so that it falls silent again, and is not left online for good


async def _round(
    database: Database,
    jobs: list[JobRecord],
    silent: list[str],
    timeout_seconds: float,
    samples: Samples,
    idle_seconds: float,
) -> None:
    holding = [job for job in jobs if job.held_since]
    followers = [job for job in jobs if job.state == State.QUEUED and job.spec.after]

    def tend(tx: Transaction) -> None:
        _give_up_nodes(tx, silent, timeout_seconds)
        _sample_use(tx, holding)
        states = tx.states_of(job_id for job in followers for job_id in job.spec.after)
        due = [
            job
            for job in holding
            if lifecycle.is_past_time_limit(job, tx.now) or _idleness_turns(job, samples, idle_seconds)
        ]
        due += [job for job in followers if lifecycle.has_news_of_earlier_jobs(job, states)]
        for job in tx.jobs_by_id({job.id for job in due}):
            with tx.changing(job):
                if _idleness_turns(job, samples, idle_seconds):
                    _turn_idle_flag(job, _idle_for(job, samples) or 0.0, tx.now)
                lifecycle.enforce_time_limit(job, tx.now)
                lifecycle.follow_earlier_jobs(job, tx.states_of(job.spec.after), tx.now)

    await database.write(tend)


def _give_up_nodes(tx: Transaction, silent_nodes: list[str], timeout_seconds: float) -> None:
    for node in [node for node in map(tx.node, silent_nodes) if node and node.online]:
        tx.save_node(replace(node, online=False))
        tx.add_event(
            Event.TYPE_NODE_LOST, f"{node.name} has been silent for {format_duration(timeout_seconds)}."
        )
        lose_workers(tx, node.name)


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
        if seconds >= (_USE_SAMPLE_SECONDS if held[user.name] else 600):
            busy = min(seconds, 2 * _USE_SAMPLE_SECONDS)
            recent = recent_use.after_holding(user.recent_devices, 0, seconds - busy)
            recent = recent_use.after_holding(recent, held[user.name], busy)
            tx.save_recent_use(user.name, recent)
