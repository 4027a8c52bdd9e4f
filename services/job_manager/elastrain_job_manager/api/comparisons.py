"""The calls of HistoryService that rank jobs, compare them, and list their metrics."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from elastrain.base import sweep
from elastrain.base.errors import ElastrainError, InvalidInputError, NotFoundError
from elastrain.base.job_status import job_status
from elastrain.base.ranking import is_held_out, rank_trials
from elastrain.v1 import history_service_pb2 as pb
from elastrain.v1.job_pb2 import Job, JobSpec, MetricRow
from elastrain.v1.search_pb2 import Search
from elastrain_job_manager.api import names, summaries
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import differences, views
from elastrain_job_manager.domain.records import JobRecord
from elastrain_job_manager.store import history, libraries, metric_rows, searches
from elastrain_job_manager.store.database import Database
from elastrain_job_manager.store.files.blob_store import BlobStore
from elastrain_job_manager.store.transaction import Transaction

MAX_CURVES = 50
_POINTS_OF_A_CURVE = 100


class Comparisons:
    def __init__(self, database: Database, blobs: BlobStore) -> None:
        self._database, self._blobs = database, blobs

    async def ListMetricRows(
        self, request: pb.ListMetricRowsRequest, caller: Caller
    ) -> pb.ListMetricRowsResponse:
        size, after = names.page_size(request.page_size), names.id_in_token(request.page_token) or 0

        def read(tx: Transaction) -> pb.ListMetricRowsResponse:
            (job,) = _own_jobs(tx, [request.name], 1, caller)
            rows, token = names.page(metric_rows.page(tx, job, after, size + 1), size, lambda row: row.id)
            found = [(row.created_at, row.step, row.metrics) for row in rows]
            if not after:
                found = sorted(found + _samples_of_fit(tx, job, rows), key=lambda each: each[0])
            reply = pb.ListMetricRowsResponse(next_page_token=token)
            for time, step, metrics in found:
                reply.rows.append(MetricRow(step=step, values={k: float(v) for k, v in metrics.items()}))
                reply.rows[-1].create_time.FromMilliseconds(round(time * 1000))
            return reply

        return await self._database.read(read)

    async def CompareCurves(
        self, request: pb.CompareCurvesRequest, caller: Caller
    ) -> pb.CompareCurvesResponse:
        def read(tx: Transaction) -> pb.CompareCurvesResponse:
            reply = pb.CompareCurvesResponse()
            for job in _own_jobs(tx, request.job_ids, MAX_CURVES, caller):
                rows = metric_rows.thinned(tx, job, _POINTS_OF_A_CURVE)
                has_own_rows = sum(request.metric in row.metrics for row in rows) > 1
                points = [] if has_own_rows or not job.step else history.points_of(tx, job)
                curves = summaries.curves(points, 0, {}, rows, only=request.metric).metrics
                if request.metric in curves:
                    reply.curves[str(job.id)].CopyFrom(curves[request.metric])
            return reply

        return await self._database.read(read)

    async def RankSweep(self, request: pb.RankSweepRequest, caller: Caller) -> pb.Ranking:
        sweep_id = names.printable(request.name.removeprefix("sweeps/"), "name")

        def read(tx: Transaction) -> pb.Ranking:
            if not (jobs := tx.jobs_of_sweep(sweep_id) if sweep_id else []):
                raise NotFoundError(f'There is no sweep "{sweep_id[:40]}".')
            search = views.search(searches.find(tx, sweep_id), is_for_owner=caller.owns(jobs[0]))
            return _ranking(jobs, caller, request, search)

        return await self._database.read(read)

    async def CompareJobs(self, request: pb.CompareJobsRequest, caller: Caller) -> pb.Comparison:
        def read(tx: Transaction) -> pb.Comparison:
            jobs = _own_jobs(tx, request.job_ids, sweep.MAX_JOBS, caller)
            comparison = pb.Comparison(ranking=_ranking(jobs, caller, request, None))
            for kind, facts in self._facts(tx, jobs):
                found, more = differences.differences(kind, facts)
                comparison.differences.extend(found)
                comparison.left_out += more
            return comparison

        return await self._database.read(read)

    def _facts(
        self, tx: Transaction, jobs: Sequence[JobRecord]
    ) -> list[tuple[str, dict[str, differences.Facts]]]:
        """A job that has not started has no libraries, and a cleaned one no files. Those do not count."""

        @functools.cache
        def files(user: str, digest: str) -> differences.Facts | None:
            with contextlib.suppress(ElastrainError):
                return differences.facts_of_files(
                    self._blobs.entries(f"users/{user}", digest) if digest else []
                )
            return None

        versions = functools.cache(lambda digest: libraries.read(tx, digest) or None)
        own = {job.id: differences.facts_of(job) for job in jobs}
        tables: list[tuple[str, Mapping[int, differences.Facts | None]]] = [
            (kind, {job.id: own[job.id][kind] for job in jobs})
            for kind in ("flag", "setting", "input", "code")
        ]
        tables += [
            ("code", {job.id: files(job.user, job.spec.workdir_digest) for job in jobs}),
            ("library", {job.id: versions(job.provenance.get("libraries", "")) for job in jobs}),
            ("device", {job.id: own[job.id]["device"] or None for job in jobs}),
        ]
        return [
            (kind, {str(job_id): facts for job_id, facts in table.items() if facts is not None})
            for kind, table in tables
        ]


def _own_jobs(tx: Transaction, texts: Sequence[str], most: int, caller: Caller) -> list[JobRecord]:
    if len(texts) > most:
        raise InvalidInputError(f"That is {len(texts)} jobs, and the limit is {most}.")
    wanted = set(map(names.job_id, texts))
    jobs = tx.jobs_by_id(wanted)
    for missing in wanted - {job.id for job in jobs}:
        raise NotFoundError(f"There is no job {missing}.")
    for job in jobs:
        caller.require_owner(job)
    return jobs


def _samples_of_fit(
    tx: Transaction, job: JobRecord, rows: Sequence[metric_rows.StoredRow]
) -> list[tuple[float, int, dict[str, str]]]:
    """A fit call without validation has no rows but its last, and one of an earlier release has none."""
    has_validated = bool(rows) and any(map(is_held_out, job.metrics))
    if has_validated or job.metrics.keys() <= job.reported.keys():
        return []
    samples = {
        point.step: (point.created_at, point.step, point.metrics) for point in history.points_of(tx, job)
    }
    samples[job.step] = (job.ended_at or tx.now, job.step, job.metrics)
    have_rows = {row.step for row in rows if row.metrics.keys() >= job.metrics.keys()}
    return [sample for step, sample in samples.items() if step not in have_rows]


def _ranking(
    records: Sequence[JobRecord],
    caller: Caller,
    request: pb.RankSweepRequest | pb.CompareJobsRequest,
    search: Search | None,
) -> pb.Ranking:
    jobs = {
        str(each.id): _in_brief(views.owners_job(each) if caller.owns(each) else views.public_job(each))
        for each in records
    }
    highest_first = request.highest_first if request.HasField("highest_first") else None
    ranking = rank_trials([job_status(job) for job in jobs.values()], search, request.by, highest_first)
    return pb.Ranking(
        jobs=[jobs[job.id] for job in ranking.jobs],
        by=ranking.by or "",
        highest_first=ranking.highest_first,
        metrics=ranking.metrics,
        best_job_id=ranking.best.id if ranking.best else "",
        summary=ranking.summary,
        search=search,
    )


def _in_brief(job: Job) -> Job:
    """A thousand whole jobs, each with its environment and its traceback, would not fit a reply."""
    return Job(
        id=job.id,
        user=job.user,
        spec=JobSpec(display_name=job.spec.display_name, parameters=job.spec.parameters),
        state=job.state,
        stopped_early=job.stopped_early,
        reason=job.reason,
        step=job.step,
        last_step=job.last_step,
        metrics=job.metrics,
    )
