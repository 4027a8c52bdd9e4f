"""The jobs that a lease could take off the queue, and what is known of how long each would run."""

from collections.abc import Hashable

from elastrain.v1.lease_service_pb2 import WaitingJob
from elastrain_job_manager.domain import budgets, lifecycle
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.store.transaction import Transaction

MAX_JOBS = 5000
_RECENT_JOBS = 200  # of each user, among which a job that has never run looks for its like


def is_waiting(job: JobRecord) -> bool:
    if job.spec.image or job.spec.mounts:  # a VM would be paid for before it turned out to lack them
        return False
    return job.state == State.QUEUED and job.spec.gpus > 0 and not (job.everyone or job.pinned_node)


def may_leave(job: JobRecord, sender: str) -> bool:
    """A job takes its code, data and secrets to the VM, which is for its owner to allow."""
    return job.spec.allow_cloud or job.user == sender


def waiting_jobs(tx: Transaction, asker: str) -> list[WaitingJob]:
    scheduled = tx.scheduled_jobs()
    owners = {user.name: user for user in tx.users()}
    waiting = [job for job in filter(is_waiting, scheduled) if not budgets.holds_back(owners[job.user], job)]
    del waiting[MAX_JOBS:]
    users = {job.user for job in waiting if not job.speeds}
    recent = [job for user in users for job in tx.page_of_jobs(None, _RECENT_JOBS, user, False)]
    measured = {
        _likeness(job): job
        for job in sorted(scheduled + recent, key=lambda job: job.id)
        if (job.speeds and job.last_step) or job.state == State.SUCCEEDED
    }
    states = tx.states_of(job_id for job in waiting for job_id in job.spec.after)
    return [
        _describe(job, measured.get(_likeness(job)), lifecycle.awaited_jobs(job, states), asker)
        for job in waiting
    ]


def _likeness(job: JobRecord) -> Hashable:
    spec = job.spec
    command = spec.shell_command, tuple(spec.argv), frozenset(spec.env.items())
    return job.user, command, spec.logical_workers, spec.gpus, tuple(spec.gpu_types)


def _describe(job: JobRecord, like: JobRecord | None, after: list[str], asker: str) -> WaitingJob:
    spec = job.spec
    shown = WaitingJob(
        id=str(job.id),
        workers=spec.min_workers,
        gpus=spec.min_workers * spec.gpus,
        logical_workers=spec.logical_workers,
        gpu_types=spec.gpu_types,
        device_type=job.device_type if job.resumable else "",
        after=after,
        may_leave=may_leave(job, asker),
    )
    if spec.HasField("time_limit"):
        shown.time_left.seconds = max(spec.time_limit.seconds - int(job.held_seconds), 1)
    source = job if job.speeds and job.last_step else like
    if source and source.speeds and source.last_step:
        shown.steps_left = max(source.last_step - (job.step if job.resumable else 0), 1)
        for speed in source.speeds:
            figures = {key: speed[key] for key in ("workers", "nodes", "step_seconds")}
            shown.speeds.add(device_types=speed["types"], **figures)
    elif source:  # it reported no steps, so its whole run counts as one
        shown.steps_left = 1
        shown.speeds.add(
            device_types=[source.device_type],
            workers=source.spec.min_workers,
            nodes=1,
            step_seconds=source.held_seconds,
        )
    return shown
