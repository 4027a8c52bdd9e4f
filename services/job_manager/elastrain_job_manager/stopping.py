"""The two halves of every stop.

A job changes state only when its workers are gone, because until then it holds their devices. So `stop` warns
the workers and sets `next_state`, and `settle` moves there after the last one.
"""

from elastrain.units import format_size
from elastrain.v1.event_pb2 import Event
from elastrain_job_manager.records import ENDED, JobRecord, State, WorkerRecord, WorkerState


def warn(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    if worker.state == WorkerState.RESERVED:
        remove(job, worker, now)
    elif worker.state != WorkerState.STOPPING:
        worker.state = WorkerState.STOPPING
        job.announce(Event.TYPE_WORKER_STOPPING, f"It is giving up {place(worker)}.")


def stop(job: JobRecord, next_state: State, reason: str, now: float) -> None:
    job.next_state, job.reason = next_state, reason
    if next_state == State.PAUSED:
        job.restart = None
    for worker in job.everyone:
        worker.successor = None
        warn(job, worker, now)
    settle(job, now)


def remove(job: JobRecord, worker: WorkerRecord, now: float) -> None:
    (job.data_workers if worker.is_data_worker else job.workers).remove(worker)
    job.ended_workers.append(worker)
    worker.state, worker.ended_at = WorkerState.ENDED, now
    if worker.is_chief:
        job.chief_address, job.resizes_of_chief, job.fit_returned = "", 0, False
    job.announce(Event.TYPE_WORKER_ENDED, f"It no longer holds {place(worker)}.")


def settle(job: JobRecord, now: float) -> None:
    if job.everyone or job.next_state is None:
        return
    job.state, job.next_state = job.next_state, None
    job.held_seconds += now - (job.held_since or now)
    job.held_since, job.waiting_since, job.queue_place = None, now, 0
    job.reached_fit, job.worker_limit, job.idle_since = False, None, None
    job.no_data_workers_reason = "" if job.state not in ENDED else job.no_data_workers_reason
    if job.state != State.SUCCEEDED:
        job.worker_limit_reason = ""
    if job.state in ENDED:
        job.ended_at = now
        job.spec.secrets.update(dict.fromkeys(job.spec.secrets, ""))
    else:
        job.exit_code = None
    job.announce(
        Event.TYPE_JOB_ENDED if job.state in ENDED else Event.TYPE_JOB_CHANGED, f"It is now {job.state}."
    )


def place(worker: WorkerRecord) -> str:
    if worker.is_data_worker:
        return f"a data worker on {worker.node}"
    share = f"{format_size(worker.grant_bytes)} of " if worker.shared else ""
    return share + (", ".join(worker.device_ids) or f"CPUs on {worker.node}")
