"""HistoryService."""

import itertools

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base.errors import InvalidInputError
from elastrain.v1 import history_service_pb2 as pb
from elastrain.v1.job_pb2 import Job
from elastrain_job_manager.api import names, summaries
from elastrain_job_manager.api.comparisons import Comparisons
from elastrain_job_manager.api.search import Search
from elastrain_job_manager.api.usage import read_usage
from elastrain_job_manager.auth.access import Caller
from elastrain_job_manager.domain import views
from elastrain_job_manager.domain.records import JobRecord, State
from elastrain_job_manager.domain.size_limit import size_limit
from elastrain_job_manager.store import history, metric_rows
from elastrain_job_manager.store.transaction import Transaction

MAX_TIMELINE_WORKERS = 20_000
MAX_PERIODS = 1000
OVERVIEW_JOBS = 20
MAX_QUERY_CHARACTERS = 500

_DEFAULT_SPAN_SECONDS = 3600


class HistoryApi(Comparisons):
    async def GetCurves(self, request: pb.GetCurvesRequest, caller: Caller) -> pb.Curves:
        def read(tx: Transaction) -> pb.Curves:
            job = tx.job(names.job_id(request.name))
            caller.require_owner(job)
            rows = metric_rows.thinned(tx, job, history.MAX_POINTS)
            return summaries.curves(history.points_of(tx, job), job.step, history.charted_metrics(job), rows)

        return await self._database.read(read)

    async def GetTimeline(self, request: pb.GetTimelineRequest, caller: Caller) -> pb.Timeline:
        return await self._database.read(lambda tx: _timeline(tx, request))

    async def GetUsage(self, request: pb.GetUsageRequest, caller: Caller) -> pb.Usage:
        if not 2 <= len(request.boundaries) <= MAX_PERIODS + 1:
            raise InvalidInputError(f"boundaries: give from 2 to {MAX_PERIODS + 1}.")
        boundaries = [_seconds(boundary) for boundary in request.boundaries]
        if any(later <= earlier for earlier, later in itertools.pairwise(boundaries)):
            raise InvalidInputError("boundaries: each must be later than the one before.")

        def read(tx: Transaction) -> pb.Usage:
            user = names.printable(request.user, "user")
            if user and not tx.user(user):
                raise InvalidInputError(f'There is no user "{user}". `elastrain users list` shows them.')
            return read_usage(tx, request, boundaries)

        return await self._database.read(read)

    async def GetOverview(self, request: pb.GetOverviewRequest, caller: Caller) -> pb.Overview:
        def read(tx: Transaction) -> pb.Overview:
            overview = pb.Overview(
                users=_loads(tx),
                queue=_shown(tx, history.head_of_queue(tx, OVERVIEW_JOBS), caller),
                running=_shown(tx, history.search_jobs(tx, OVERVIEW_JOBS, state=State.RUNNING), caller),
            )
            if (oldest := history.oldest_queue_time(tx)) is not None:
                overview.oldest_queue_time.FromMilliseconds(round(oldest * 1000))
            return overview

        return await self._database.read(read)

    async def SearchJobs(self, request: pb.SearchJobsRequest, caller: Caller) -> pb.SearchJobsResponse:
        size, before = names.page_size(request.page_size), names.id_in_token(request.page_token)
        states, tags = [request.state] * bool(request.state), [request.tag] * bool(request.tag)
        narrowing = names.narrowing(states, request.since_time, tags)
        if len(query := request.query.strip()) > MAX_QUERY_CHARACTERS:
            raise InvalidInputError(f"query: give up to {MAX_QUERY_CHARACTERS} characters.")
        wanted = Search(query).finds if query else None
        equal = {
            "user": names.printable(request.user, "user"),
            "sweep_id": names.printable(request.sweep_id, "sweep_id"),
        }

        def read(tx: Transaction) -> pb.SearchJobsResponse:
            found = history.search_jobs(tx, size + 1, before, wanted, narrowing=narrowing, **equal)
            ids, token = names.page(found, size, lambda job_id: job_id)
            return pb.SearchJobsResponse(jobs=_shown(tx, list(ids), caller), next_page_token=token)

        return await self._database.read(read)

    async def GetSizeLimit(self, request: pb.GetSizeLimitRequest, caller: Caller) -> pb.SizeLimit:
        def read(tx: Transaction) -> pb.SizeLimit:
            job = tx.job(names.job_id(request.name))
            owner = tx.user(job.user)
            return size_limit(job.spec, owner.quota if owner else None, tx.nodes())

        return await self._database.read(read)


def _timeline(tx: Transaction, request: pb.GetTimelineRequest) -> pb.Timeline:
    end = min(_seconds(request.end_time), tx.now) if request.HasField("end_time") else tx.now
    start = _seconds(request.start_time) if request.HasField("start_time") else end - _DEFAULT_SPAN_SECONDS
    if start >= end:
        raise InvalidInputError("start_time must be in the past, and before end_time.")
    stays = list(history.stays(tx, start, end, newest=MAX_TIMELINE_WORKERS + 1))
    timeline = pb.Timeline(truncated=len(stays) > MAX_TIMELINE_WORKERS)
    if timeline.truncated:
        start = stays.pop().end  # no worker that is left out lived after it
        stays = [stay._replace(start=max(stay.start, start)) for stay in stays]
    start = min((stay.start for stay in stays if stay.device_ids), default=start)
    bars = summaries.bars(stays, start, end)
    name_of = history.display_names(tx, {bar.longest.job_id for bar in bars})
    for bar in bars:
        hold = timeline.holds.add(
            device_id=bar.device_id,
            job_id=str(bar.longest.job_id),
            display_name=name_of[bar.longest.job_id],
            user=bar.longest.user,
            job_count=len(bar.job_ids),
        )
        _set_span(hold, bar.start, bar.end)
    _set_span(timeline, start, end)
    return timeline


def _loads(tx: Transaction) -> list[pb.UserLoad]:
    running, queued = history.count_jobs(tx, State.RUNNING), history.count_jobs(tx, State.QUEUED)
    users, held, active = tx.users(), history.held_devices(tx), running + queued
    nodes = [node for node in tx.nodes() if node.online and not (node.draining or node.leased)]
    devices = sum(not device.lost for node in nodes for device in node.devices)
    share_of = summaries.shares([user for user in users if active[user.name]], devices)
    return [
        pb.UserLoad(
            user=user.name,
            held_devices=held.get(user.name, 0),
            share_devices=share_of.get(user.name, 0),
            recent_devices=user.recent_devices,
            running_jobs=running[user.name],
            queued_jobs=queued[user.name],
            quota=user.quota,
        )
        for user in users
        if user.token_hash or active[user.name]
    ]


def _shown(tx: Transaction, job_ids: list[int], caller: Caller) -> list[Job]:
    return [_as_seen_by(caller, job) for job in history.jobs_with_ids(tx, job_ids)]


def _as_seen_by(caller: Caller, job: JobRecord) -> Job:
    return views.owners_job(job) if caller.owns(job) else views.public_job(job)


def _seconds(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9


def _set_span(message: pb.Hold | pb.Timeline, start: float, end: float) -> None:
    message.start_time.FromMilliseconds(round(start * 1000))
    message.end_time.FromMilliseconds(round(end * 1000))
