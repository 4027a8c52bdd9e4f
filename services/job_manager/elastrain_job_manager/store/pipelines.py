"""How jobs depend on each other: who follows whom, and who needs whose files."""

import sqlalchemy as sa

from elastrain.base.errors import InvalidInputError, PermissionDeniedError
from elastrain.base.input_source import Source, parse_source
from elastrain.base.units import is_sweep
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain import lifecycle, memory
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.store.schema import job_inputs, jobs, searches
from elastrain_job_manager.store.transaction import Transaction

_BAD_ENDS = (State.FAILED, State.CANCELLED)


def new_job(tx: Transaction, user: str, spec: JobSpec) -> JobRecord:
    """Ready for `tx.add_job`."""
    for name, text in sorted(spec.inputs.items()):
        source = parse_source(text)
        require_own(tx, user, name, source.origin)
        spec.after[:] = dict.fromkeys([*spec.after, *_awaited_for(tx, source)])
    states = tx.states_of(spec.after)
    for missing in set(spec.after) - states.keys():
        raise InvalidInputError(f"after: there is no {lifecycle.called(missing)}.")
    job = JobRecord(user, spec, tx.now, traceparent=tx.traceparent, memory_key=memory.memory_key(user, spec))
    job.peak_bytes = tx.remembered_peak(job.memory_key) if job.memory_key else 0
    job.announce(Event.TYPE_JOB_SUBMITTED, f"{user} submitted it.")
    follow_earlier_jobs(tx, job)
    return job


def follow_earlier_jobs(tx: Transaction, job: JobRecord) -> None:
    """A job that fails because an earlier stage did also names the stage at which the trouble began."""
    was_queued = job.state == State.QUEUED
    lifecycle.follow_earlier_jobs(job, tx.states_of(job.spec.after), tx.now)
    if was_queued and job.state == State.FAILED and (chain := _failed_stages(tx, job))[1:]:
        job.reason += f" The trouble began with job {chain[-1].id} ({chain[-1].display_name})."


def jobs_that_need(tx: Transaction, job: JobRecord) -> list[int]:
    """Those that take its outputs, and have not ended or belong to a search that makes more trials."""
    open_searches = sa.select(searches.c.sweep_id).filter_by(closed=False)
    query = (
        sa.select(jobs.c.id)
        .join_from(job_inputs, jobs)
        .where(job_inputs.c.origin.in_([str(job.id), job.sweep_id]))
        .where(jobs.c.ended_at.is_(None) | jobs.c.sweep_id.in_(open_searches))
    )
    return sorted(set(tx.run(query).scalars()))


def _awaited_for(tx: Transaction, source: Source) -> list[str]:
    """Four folds must not pass for five, so `all` needs each job of a sweep. A search's may stop or fail."""
    if source.kind != "all":
        return [source.origin]
    is_a_search = sa.exists().where(searches.c.sweep_id == source.origin)
    each = sa.select(jobs.c.id).filter_by(sweep_id=source.origin).where(~is_a_search).order_by("id")
    return [str(job_id) for job_id in tx.run(each).scalars()] or [source.origin]


def require_own(tx: Transaction, user: str, name: str, origin: str) -> None:
    """Not even an admin's job reads another user's outputs."""
    if is_sweep(origin):
        named = jobs.c.sweep_id == origin
    elif origin.isascii() and origin.isdecimal() and len(origin) < 19 and str(int(origin)) == origin:
        named = jobs.c.id == int(origin)
    else:
        raise InvalidInputError(f'inputs: {name}: "{origin[:80]}" is not a job id.')
    found = tx.run(
        sa.select(jobs.c.user, jobs.c.files_expired).where(named).order_by("files_expired")
    ).first()
    if found is None:
        raise InvalidInputError(f"inputs: {name}: there is no {lifecycle.called(origin)}.")
    if found.user != user:
        raise PermissionDeniedError(f"inputs: {name}: {lifecycle.called(origin)} belongs to {found.user}.")
    if found.files_expired:
        raise InvalidInputError(f"inputs: {name}: the files of {lifecycle.called(origin)} have been deleted.")


def _failed_stages(tx: Transaction, job: JobRecord) -> list[JobRecord]:
    """From the one that the job follows, back to the first that did not merely follow another."""
    chain: list[JobRecord] = []
    while job.state == State.FAILED and not job.has_run:
        states = tx.states_of(job.spec.after)
        if not (failed := next((each for each in job.spec.after if states[each] in _BAD_ENDS), None)):
            break
        chain.append(job := tx.job(int(failed.removeprefix("sweep-"))))  # a sweep is named after its first
    return chain
