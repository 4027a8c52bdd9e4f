"""Suspends a job that cannot resume, by freezing its processes where they are.

Its nodes are asked first, and may refuse. Only once all have answered does the job give up its devices: its
workers move to `frozen_workers`, where they book host memory and nothing else. They are thawed on the same
devices, and any stop ends them like other workers.
"""

from elastrain.v1.event_pb2 import Event
from elastrain.v1.node_service_pb2 import FreezeResult
from elastrain_job_manager.domain import runs
from elastrain_job_manager.domain.records import JobRecord, State, WorkerRecord, WorkerState, staying
from elastrain_job_manager.domain.stopping import place, warn

_REFUSAL_SECONDS = 60.0  # after that, its cause may have passed
_MAX_REFUSAL_CHARACTERS = 500


def obstacle(job: JobRecord) -> str:
    """As a clause. Empty if its nodes may be asked."""
    programs = [worker for worker in job.workers if runs.keeps_files(job, worker)]
    if job.frozen_as:
        return ""
    if job.next_state or not programs or any(worker.state != WorkerState.RUNNING for worker in programs):
        return "it is starting or stopping"
    if job.spec.interactive:
        return "someone may be typing in it"
    if job.pinned_node:
        return "its leased VM would go on costing money"
    if any(worker.is_awaited for worker in programs):
        return "its node does not answer"
    if not all(worker.can_freeze for worker in programs):
        return "its GPU's driver has not passed the node's self-test for that"
    return ""


def is_worth_asking(job: JobRecord, now: float) -> bool:
    was_refused = job.freeze_refusal and abs(now - job.freeze_refused_at) < _REFUSAL_SECONDS
    return not (job.frozen_as or was_refused or obstacle(job))


def is_under_way(job: JobRecord) -> bool:
    return bool(job.frozen_as) and job.frozen_at is None and job.next_state is None


def request_for(job: JobRecord, worker: WorkerRecord) -> int:
    """What its node is told. One that is to stop is not thawed first, since its device is not its own."""
    if job.frozen_at is None and worker.state not in (WorkerState.FREEZING, WorkerState.FROZEN):
        return 0
    # A chief lets its added workers go first, and with them its NCCL communicator.
    return job.freeze_requests * all(runs.keeps_files(job, each) for each in job.everyone)


def freeze(job: JobRecord, state: State, reason: str, now: float) -> None:
    """`state` is the one that it has while frozen. Of a job that already is, only that changes."""
    if not job.frozen_as:
        job.freeze_requests, job.freeze_refusal = job.freeze_requests + 1, ""
        for worker in job.everyone:
            if runs.keeps_files(job, worker):
                worker.state = WorkerState.FREEZING
            else:  # a chief gets others once it goes on
                worker.successor = None
                warn(job, worker, now)
    job.frozen_as, job.reason = state, reason
    if job.frozen_at is not None:
        _enter_state(job, now)


def node_reported(job: JobRecord, worker: WorkerRecord, result: FreezeResult, now: float) -> None:
    if result.request != job.freeze_requests or worker.state != WorkerState.FREEZING:
        return
    if result.refusal:
        job.freeze_refusal, job.freeze_refused_at = result.refusal[:_MAX_REFUSAL_CHARACTERS], now
        job.reason = f"It could not be frozen, because {job.freeze_refusal}."
        job.announce(Event.TYPE_JOB_CHANGED, job.reason)
        _call_off(job)
        return
    worker.state = WorkerState.FROZEN
    worker.frozen_bytes = max(result.host_bytes, job.spec.memory_bytes) + max(result.device_bytes, 0)
    settle(job, now)


def settle(job: JobRecord, now: float) -> None:
    """After a worker has been frozen, or has ended."""
    if not job.frozen_as or job.frozen_at is not None:
        return
    if job.next_state:
        _call_off(job)
    elif job.chief and job.chief.state not in (WorkerState.FREEZING, WorkerState.FROZEN):
        _call_off(job)  # it was replaced meanwhile
    elif job.workers and all(worker.state == WorkerState.FROZEN for worker in job.everyone):
        job.workers, job.frozen_workers, job.frozen_at = [], job.workers, now
        job.held_seconds += max(now - (job.held_since or now), 0)
        job.held_since = job.pace_window = job.idle_since = None
        for worker in job.frozen_workers:
            worker.frozen_spans = [*worker.frozen_spans, [now, None]]
            job.announce(Event.TYPE_JOB_CHANGED, f"It is frozen, and no longer holds {place(worker)}.")
        _enter_state(job, now)


def thaw(job: JobRecord, now: float) -> None:
    job.workers, job.frozen_workers, job.frozen_as, job.frozen_at = job.frozen_workers, [], "", None
    job.state, job.held_since, job.sized_at = State.RUNNING, now, now
    for worker in staying(job.workers):
        worker.state = WorkerState.RUNNING
        worker.frozen_spans = [*worker.frozen_spans[:-1], [worker.frozen_spans[-1][0], now]]
        job.announce(Event.TYPE_JOB_CHANGED, f"It is thawed, and goes on with {place(worker)}.")


def _enter_state(job: JobRecord, now: float) -> None:
    job.state, job.waiting_since, job.queue_place = job.frozen_as, now, 0
    job.expected_start, job.unknown_start = None, ""
    job.announce(Event.TYPE_JOB_CHANGED, f"It is now {job.state}.")


def _call_off(job: JobRecord) -> None:
    job.frozen_as = ""
    for worker in job.workers:
        if worker.state in (WorkerState.FREEZING, WorkerState.FROZEN):
            worker.state = WorkerState.RUNNING
