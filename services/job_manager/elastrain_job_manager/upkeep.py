"""What the passing of time changes: silent nodes, recent use, time limits, and jobs that follow others."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from elastrain import recent_use
from elastrain.units import format_duration
from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_job_manager import lifecycle
from elastrain_job_manager.records import JobRecord, WorkerRecord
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

    def excuse(self, seconds: float) -> None:
        """The job manager itself stood still for this long, as when a laptop sleeps."""
        self._heard = {node: heard + seconds for node, heard in self._heard.items()}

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
            for worker in list(job.workers):
                # Losing a chief can release the job's reserved workers, so look again each time.
                if worker in job.workers and worker.node == node and is_lost(worker):
                    lifecycle.worker_ended(job, worker, WorkerExit(lost=True), "", tx.now)


async def keep_up(database: Database, liveness: Liveness) -> None:
    while True:
        began = time.monotonic()
        await asyncio.sleep(_ROUND_SECONDS)
        liveness.excuse(time.monotonic() - began - _ROUND_SECONDS)
        silent = liveness.give_up_on_silent_nodes()
        try:
            await database.write(lambda tx, silent=silent: _round(tx, silent, liveness.timeout_seconds))  # type: ignore[misc]
        except Exception:
            log.exception("Upkeep failed")
            for node in silent:
                liveness.heard_from(node)  # so that it falls silent again, and is not left online for good


def _round(tx: Transaction, silent_nodes: list[str], timeout_seconds: float) -> None:
    for node in filter(None, map(tx.node, silent_nodes)):
        tx.save_node(replace(node, online=False))
        tx.add_event(
            Event.TYPE_NODE_LOST, f"{node.name} has been silent for {format_duration(timeout_seconds)}."
        )
        lose_workers(tx, node.name)
    scheduled = tx.scheduled_jobs()
    _sample_use(tx, scheduled)
    jobs = [job for job in scheduled if job.spec.after or job.spec.HasField("time_limit")]
    states = tx.states_of(job_id for job in jobs for job_id in job.spec.after)
    for job in jobs:
        with tx.changing(job):
            lifecycle.enforce_time_limit(job, tx.now)
            lifecycle.follow_earlier_jobs(job, states, tx.now)


def _sample_use(tx: Transaction, jobs: list[JobRecord]) -> None:
    held: Counter[str] = Counter()
    for job in jobs:
        held[job.user] += len(job.workers) * job.spec.gpus
    for user in tx.users():
        seconds = tx.now - user.recent_at
        # An idle user is written seldom, so a long gap was idle but for its end.
        if seconds >= (_USE_SAMPLE_SECONDS if held[user.name] else 600):
            busy = min(seconds, 2 * _USE_SAMPLE_SECONDS)
            recent = recent_use.after_holding(user.recent_devices, 0, seconds - busy)
            recent = recent_use.after_holding(recent, held[user.name], busy)
            tx.save_user(replace(user, recent_devices=recent, recent_at=tx.now))
