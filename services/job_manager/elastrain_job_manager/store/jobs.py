"""Jobs and their workers."""

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from elastrain.base.errors import NotFoundError
from elastrain.base.input_source import parse_source
from elastrain.base.units import is_sweep
from elastrain.v1.cluster_pb2 import Device
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.domain.records import (
    ENDED,
    JobRecord,
    State,
    StopCause,
    WorkerRecord,
)
from elastrain_job_manager.store.events import EventQueries
from elastrain_job_manager.store.identities import IdentityQueries
from elastrain_job_manager.store.schema import (
    job_inputs,
    job_tags,
    jobs,
    searches,
    workers,
)
from elastrain_job_manager.store.topics import (
    SEARCHES_TOPIC,
    job_topic,
    node_topic,
)

# Too frequent to change the etag.
_PROGRESS_COLUMNS = {
    "step", "last_step", "metrics", "chief_address", "speeds", "pace_window", "queue_place", "input",
    "reported", "reported_step", "report_count",
}  # fmt: skip
# What a node is told about a worker depends on these.
_ASSIGNMENT_COLUMNS = {"resumable", "fit_returned", "inexact_resume_reason", "carried_digest", "awaited"}
_WORKER_FIELDS = [column.name for column in workers.c if column.name != "job_id"]
_JOB_FIELDS = [column.name for column in jobs.c if column.name != "id"]
_JSON_FIELDS = [column.name for column in jobs.c if isinstance(column.type, sa.JSON)]

# Building a statement costs more than running it, so those of every submit and every report are built once.
_JOB = jobs.select().where(jobs.c.id == sa.bindparam("job"))
_JOB_OF_REQUEST = jobs.select().filter_by(user=sa.bindparam("owner"), request_id=sa.bindparam("request"))
_COUNT_UNENDED = sa.select(sa.func.count()).where(
    jobs.c.user == sa.bindparam("owner"), sa.or_(*(jobs.c.state == s for s in State if s not in ENDED))
)
_PRESENT_WORKERS = (
    workers.select()
    .where(workers.c.job_id.in_(sa.bindparam("jobs", expanding=True)), workers.c.ended_at.is_(None))
    .order_by("rank", "id")
)
_AWAITED_WORKERS = workers.select().filter_by(is_awaited=True, node=sa.bindparam("place")).order_by("id")
_ADD_JOB = jobs.insert()
_CHANGE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("job"))


class Note(NamedTuple):
    """Why a job waits, and its place in the queue."""

    job: int
    seen: int
    """The job's version."""
    why: str
    """Empty: as before."""
    place: int


class Narrowing(NamedTuple):
    """Each that is set leaves fewer jobs in a list."""

    states: Collection[str] = ()
    since: float | None = None
    tags: Collection[str] = ()

    def conditions(self) -> Iterator[sa.ColumnElement[bool]]:
        if self.states:
            yield jobs.c.state.in_(self.states)
        if self.since is not None:
            yield jobs.c.created_at >= self.since
        for tag in self.tags:
            yield jobs.c.id.in_(sa.select(job_tags.c.job_id).filter_by(tag=tag))


ANY_JOB = Narrowing()


class JobQueries(EventQueries, IdentityQueries):
    def job(self, job_id: int) -> JobRecord:
        for job in self._jobs(_JOB, job=job_id):
            return job
        raise NotFoundError(f"There is no job {job_id}.")

    def job_of_request(self, user: str, request_id: str) -> JobRecord | None:
        return next(iter(self._jobs(_JOB_OF_REQUEST, owner=user, request=request_id)), None)

    def scheduled_jobs(self) -> list[JobRecord]:
        is_frozen = (jobs.c.state == State.PAUSED) & jobs.c.frozen_at.is_not(None)
        is_active = jobs.c.state.in_([State.QUEUED, State.RUNNING])
        return self._jobs(jobs.select().where(is_active | is_frozen).order_by("id"))

    def holding_jobs(self) -> list[JobRecord]:
        """Those with workers."""
        return self._jobs(jobs.select().where(jobs.c.held_since.is_not(None)))

    def jobs_begun_before_generations(self) -> list[JobRecord]:
        """Those that may yet start again."""
        may_go_on = jobs.c.ended_at.is_(None) | (jobs.c.stop_cause == StopCause.OUT_OF_TIME)
        return self._jobs(jobs.select().filter_by(generation=0, has_run=True).where(may_go_on))

    def jobs_by_id(self, job_ids: Iterable[int]) -> list[JobRecord]:
        wanted = sorted(job_ids)
        batches = (wanted[start : start + 500] for start in range(0, len(wanted), 500))
        return [job for batch in batches for job in self._jobs(jobs.select().where(jobs.c.id.in_(batch)))]

    def jobs_holding_for(self, node_names: Collection[str], user_names: Collection[str]) -> list[JobRecord]:
        """Those with a worker on one of these nodes, and those of these users that have any."""
        here = sa.select(workers.c.job_id).where(workers.c.ended_at.is_(None), workers.c.node.in_(node_names))
        found = set(self.run(here).scalars())
        if user_names:
            theirs = sa.select(jobs.c.id).where(jobs.c.held_since.is_not(None), jobs.c.user.in_(user_names))
            found.update(self.run(theirs).scalars())
        return self.jobs_by_id(found)

    def explain(self, notes: Sequence[Note]) -> None:
        """Many at once, without reading the jobs. A job that has changed since is left as it is."""
        if not notes:
            return
        reason = sa.func.coalesce(sa.func.nullif(sa.bindparam("why", type_=sa.Text), ""), jobs.c.reason)
        statement = _CHANGE_JOB.where(
            jobs.c.version == sa.bindparam("seen"), jobs.c.next_state.is_(None)
        ).values(
            reason=reason,
            queue_place=sa.bindparam("place"),
            version=jobs.c.version + sa.case((jobs.c.reason == reason, 0), else_=1),
        )
        self.run(statement.where(jobs.c.ended_at.is_(None)), [note._asdict() for note in notes])
        self.changed_jobs.update(note.job for note in notes)
        self.topics.update(job_topic(note.job) for note in notes)

    def foretell(self, job_id: int, start: float | None, unknown: str) -> None:
        """It is no change of the job, so its etag stays."""
        waits = _CHANGE_JOB.where(jobs.c.state == State.QUEUED, jobs.c.held_since.is_(None))
        self.run(waits, {"job": job_id, "expected_start": start, "unknown_start": unknown})
        self.changed_jobs.add(job_id)

    def jobs_of_sweep(self, sweep_id: str) -> list[JobRecord]:
        return self._jobs(jobs.select().filter_by(sweep_id=sweep_id).order_by("id"))

    def count_unended_jobs(self, user: str) -> int:
        return self.run(_COUNT_UNENDED, {"owner": user}).scalar_one()

    def remembered_peak(self, memory_key: str) -> int:
        """What the latest run of the same job needed, or 0."""
        query = sa.select(jobs.c.peak_bytes, jobs.c.ran_out_at_bytes).filter_by(memory_key=memory_key)
        query = query.where(jobs.c.peak_bytes > 0, jobs.c.state != State.FAILED)
        return int(max(self.run(query.order_by(jobs.c.id.desc()).limit(1)).first() or [0]))

    def ids_of_jobs_with_files(self, user: str) -> Sequence[int]:
        query = sa.select(jobs.c.id).filter_by(user=user, files_expired=False)
        return self.run(query.where(jobs.c.started_at.is_not(None))).scalars().all()

    def ids_kept_for(self, seconds: float) -> Sequence[int]:
        """Of jobs that still have files. Both the date and the steady clock have to say so."""
        query = sa.select(jobs.c.id).filter_by(files_expired=False).where(jobs.c.kept_seconds >= seconds)
        return self.run(query.where(jobs.c.ended_at < self.now - seconds)).scalars().all()

    def age_ended_jobs(self, seconds: float) -> None:
        """A job's count starts at the first call after its end."""
        ended = jobs.update().filter_by(files_expired=False).where(jobs.c.ended_at.is_not(None))
        self.run(ended.values(kept_seconds=sa.func.coalesce(jobs.c.kept_seconds + seconds, 0.0)))

    def count_against_time_limits(self, seconds_of_job: Mapping[int, float]) -> None:
        if seconds_of_job:
            statement = _CHANGE_JOB.values(counted_seconds=jobs.c.counted_seconds + sa.bindparam("more"))
            self.run(statement, [{"job": job, "more": more} for job, more in seconds_of_job.items()])
            self.changed_jobs.update(seconds_of_job)

    def workdirs_in_use(self, user: str) -> set[str]:
        specs = self.run(sa.select(jobs.c.spec).filter_by(user=user, files_expired=False)).scalars()
        to_come = self.run(sa.select(searches.c.spec).filter_by(user=user, closed=False)).scalars()
        return {JobSpec.FromString(spec).workdir_digest for spec in (*specs, *to_come)} - {""}

    def count_jobs_by_state(self) -> dict[str, int]:
        return dict(self.run(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)).all())

    def jobs_on(self, node: str) -> list[JobRecord]:
        here = sa.select(workers.c.job_id).where(workers.c.ended_at.is_(None), workers.c.node == node)
        return self._jobs(jobs.select().where(jobs.c.id.in_(here)).order_by("id"))

    def page_of_jobs(
        self,
        before_id: int | None,
        size: int,
        user: str,
        active_only: bool,
        sweep_id: str = "",
        prefix: str = "",
        narrowing: Narrowing = ANY_JOB,
    ) -> list[JobRecord]:
        query = jobs.select().where(*narrowing.conditions()).order_by(jobs.c.id.desc()).limit(size)
        if sweep_id:
            query = query.where(jobs.c.sweep_id == sweep_id)
        if prefix:
            query = query.where(sa.func.substr(jobs.c.display_name, 1, len(prefix)) == prefix)
        if before_id is not None:
            query = query.where(jobs.c.id < before_id)
        if user:
            query = query.where(jobs.c.user == user)
        if active_only:
            query = query.where(jobs.c.state.not_in(ENDED))
        return self._jobs(query)

    def states_of(self, ids: Iterable[str]) -> dict[str, str]:
        """Of jobs and of sweeps, as `after` names them."""
        unique = set(ids)
        states = {each: state for each in unique if is_sweep(each) and (state := self._state_of_sweep(each))}
        if wanted := {int(each) for each in unique if not is_sweep(each)}:
            rows = self.run(sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(wanted)))
            states |= {str(job_id): state for job_id, state in rows}
        return states

    def _state_of_sweep(self, sweep_id: str) -> str | None:
        states = set(self.run(sa.select(jobs.c.state).filter_by(sweep_id=sweep_id).distinct()).scalars())
        if not states:
            return None
        query = sa.select(searches.c.search).filter_by(sweep_id=sweep_id)
        search = Search.FromString(stored) if (stored := self.run(query).scalar()) else Search(closed=True)
        if not (search.closed and states.issubset(ENDED)):
            return State.RUNNING
        if search.reason:  # what was to follow its best trial must not go on with the best of a few
            return State.CANCELLED
        return next(state for state in ENDED if state in states)

    def job_id_of_worker(self, worker_id: int) -> int | None:
        """None for a worker that has ended."""
        query = sa.select(workers.c.job_id).where(workers.c.id == worker_id, workers.c.ended_at.is_(None))
        return self.run(query).scalar()

    def awaited_on(self, node: str) -> dict[int, list[WorkerRecord]]:
        """By job: the workers whose exit or files this node still owes."""
        found: dict[int, list[WorkerRecord]] = {}
        for row in self.run(_AWAITED_WORKERS, {"place": node}):
            found.setdefault(row.job_id, []).append(_worker(row))
        return found

    def workers_with_files(self, job_id: int) -> list[WorkerRecord]:
        """Past and present, oldest first."""
        has_files = sa.or_(workers.c.files_digest != "", workers.c.late_files_digest != "")
        query = workers.select().filter_by(job_id=job_id).where(has_files).order_by("id")
        return [_worker(row) for row in self.run(query)]

    def workers_of(self, job_id: int, rank: int) -> list[WorkerRecord]:
        """Past and present, oldest first."""
        query = workers.select().filter_by(job_id=job_id, rank=rank).order_by("id")
        return [_worker(row) for row in self.run(query)]

    def add_job(self, job: JobRecord) -> None:
        job.spec = self.keyring.sealed(job.spec)
        job.id = self.insert(_ADD_JOB, _columns_of(job))
        self.changed_jobs.add(job.id)
        self._add_events_of(job)
        self.copy_tags(job, [])
        for origin in {parse_source(text).origin for text in job.spec.inputs.values()}:
            self.run(job_inputs.insert(), {"origin": origin, "job_id": job.id})

    def copy_tags(self, job: JobRecord, before: Collection[str]) -> None:
        for tag in set(before) - set(job.spec.tags):
            self.run(job_tags.delete().filter_by(tag=tag, job_id=job.id))
        for tag in set(job.spec.tags) - set(before):
            self.run(job_tags.insert(), {"tag": tag, "job_id": job.id})

    @contextlib.contextmanager
    def changing(self, job: JobRecord) -> Iterator[JobRecord]:
        """Store what the block changes in the job, its workers and its events."""
        job_before = _columns_of(job) | {name: copy.deepcopy(getattr(job, name)) for name in _JSON_FIELDS}
        workers_before = {worker.id: replace(worker) for worker in job.everyone}
        yield job
        changed = {name: value for name, value in _columns_of(job).items() if value != job_before[name]}
        everyone = job.ended_workers + job.everyone
        changed_workers = [worker for worker in everyone if worker != workers_before.get(worker.id)]
        for worker in changed_workers:
            if not worker.id:
                devices = self._devices_of(worker) if worker.device_ids else []
                worker.device_type = devices[0].type if devices else ""
                worker.can_freeze = all(device.can_freeze for device in devices)
            values = {name: getattr(worker, name) for name in _WORKER_FIELDS if name != "id"}
            if worker.id:
                self.run(workers.update().where(workers.c.id == worker.id), values)
            else:
                worker.id = self.insert(workers.insert(), values | {"job_id": job.id})
        if changed_workers or changed.keys() & _ASSIGNMENT_COLUMNS:
            self.topics.update(node_topic(worker.node) for worker in everyone)
        if changed_workers or changed.keys() - _PROGRESS_COLUMNS:
            changed["version"] = job.version = job.version + 1
            self.topics.add(job_topic(job.id))
        if changed:
            self.run(_CHANGE_JOB, changed | {"job": job.id})
            self.changed_jobs.add(job.id)
        if job.sweep_id and changed.keys() & {"state", "next_state", "report_count"}:
            self.topics.add(SEARCHES_TOPIC)
        job.ended_workers.clear()
        self._add_events_of(job)

    def _devices_of(self, worker: WorkerRecord) -> list[Device]:
        devices = node.devices if (node := self.node(worker.node)) else []
        return [device for device in devices if device.id in worker.device_ids]

    def _jobs(self, query: sa.Select[Any], **values: object) -> list[JobRecord]:
        result = self.run(query, values)
        names = list(result.keys())
        found = {row.id: _job(dict(zip(names, row, strict=True))) for row in result.all()}
        if holders := [job.id for job in found.values() if job.held_since is not None or job.frozen_as]:
            for row in self.run(_PRESENT_WORKERS, {"jobs": holders}).all():
                job, worker = found[row.job_id], _worker(row)
                trainers = job.workers if job.frozen_at is None else job.frozen_workers
                (job.data_workers if worker.is_data_worker else trainers).append(worker)
        return list(found.values())

    def _add_events_of(self, job: JobRecord) -> None:
        for event_type, message, owners_detail in job.events:
            self.add_event(event_type, message, job, owners_detail)
        job.events.clear()


def _columns_of(job: JobRecord) -> dict[str, Any]:
    values = {name: getattr(job, name) for name in _JOB_FIELDS}
    return values | {"spec": job.spec.SerializeToString(deterministic=True)}


def _job(columns: dict[str, Any]) -> JobRecord:
    del columns["display_name"]  # a copy from the spec, to search by
    columns["spec"] = JobSpec.FromString(columns["spec"])
    return JobRecord(**columns)


def _worker(row: Any) -> WorkerRecord:
    return WorkerRecord(**{name: getattr(row, name) for name in _WORKER_FIELDS})
