"""Records the times for which workers hold devices without using them, for `usage`."""

import math
from collections.abc import Iterable

from elastrain_job_manager.domain.records import JobRecord, WorkerRecord, WorkerState
from elastrain_job_manager.domain.samples import Samples
from elastrain_job_manager.store import idle_spans
from elastrain_job_manager.store.transaction import Transaction

_SHORTEST_SECONDS = 10.0  # a shorter gap is a part of any job's work


class IdleTime:
    def __init__(self, samples: Samples, idle_seconds: float) -> None:
        self._samples, self._shortest = samples, min(idle_seconds, _SHORTEST_SECONDS)
        self._recorded_at = -math.inf

    def record(self, tx: Transaction, holding: Iterable[JobRecord]) -> None:
        if 0 <= tx.now - self._recorded_at < self._shortest / 2:
            return
        self._recorded_at = tx.now
        for worker in (worker for job in holding for worker in job.workers):
            if (seconds := self._idle_for(worker, tx.now)) >= self._shortest:
                idle_spans.extend(tx, worker.id, tx.now - seconds)

    def _idle_for(self, worker: WorkerRecord, now: float) -> float:
        if worker.state == WorkerState.RESERVED:
            return now - worker.created_at
        seen = [self._samples.of_worker(worker.id, device_id) for device_id in worker.device_ids]
        return min((each.idle_seconds if each else 0.0 for each in seen), default=0.0)
