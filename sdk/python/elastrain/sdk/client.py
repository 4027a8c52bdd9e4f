"""The Python SDK. The command line is built on it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from elastrain.base import tracing
from elastrain.base.errors import InvalidInputError
from elastrain.base.home import find_login
from elastrain.base.job_status import JobStatus
from elastrain.base.rpc.wire import join_address, split_address
from elastrain.base.units import is_sweep
from elastrain.sdk import naming
from elastrain.sdk.job import Job
from elastrain.sdk.nodes import NodeCalls
from elastrain.sdk.session import Session
from elastrain.sdk.sweep import Sweep
from elastrain.sdk.users import User, UserCalls, user_of
from elastrain.v1 import job_pb2, job_service_pb2
from elastrain.v1.event_pb2 import Event

if TYPE_CHECKING:
    from datetime import datetime

    from elastrain.sdk.comparison import Comparison
    from elastrain.sdk.job_file import Submission
    from elastrain.sdk.leases import Leases
    from elastrain.sdk.tensorboard.board import TensorBoard
    from elastrain.sdk.usage import UsageRow


@dataclass(frozen=True)
class JobEvent:
    time: str
    type: str
    job: str | None
    message: str


@dataclass(frozen=True)
class ClusterStatus:
    version: str
    user: User
    """The caller."""
    dashboard_url: str
    uses_nats: bool
    nats_connected: bool
    unpublished_events: int


class Client(NodeCalls, UserCalls):
    """A connection to a cluster. With no arguments it uses the same login as the command line.

    Once the cluster has answered, a call outlasts an outage of up to `retry_seconds`. `on_remark` is told of
    such an outage, and of files that an upload leaves out; by default those are logged as warnings.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        retry_seconds: float = 120.0,
        on_remark: Callable[[str], None] | None = None,
    ) -> None:
        self._session = Session(find_login(address, token), retry_seconds, on_remark)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.connection.close()

    @property
    def address(self) -> str:
        return self._session.connection.address

    @contextlib.contextmanager
    def reporting_transfers(self, on_transfer: Callable[[int, int], None]) -> Iterator[None]:
        """Within the block, uploads and downloads call it with the bytes that are done, and the total."""
        before, self._session.on_transfer = self._session.on_transfer, on_transfer
        try:
            yield
        finally:
            self._session.on_transfer = before

    def submit(
        self,
        command: "str | Sequence[str] | Submission | None" = None,
        *,
        job_file: str | os.PathLike[str] | None = None,
        request_id: str | None = None,
        **keys: object,
    ) -> Job:
        """Upload the working directory and queue a job.

        `keys` are those of a job file, such as `workers="1..4"`, and override the ones in `job_file`.
        A second submit with the same `request_id` returns the first one's job.
        """
        submission = _submission(command, job_file, keys)
        request = job_service_pb2.CreateJobRequest(
            job=job_pb2.Job(spec=submission.spec), request_id=request_id or ""
        )
        job_id = self._create(self._session.jobs.CreateJob, request, request.job.spec, submission.workdir)
        return Job(self._session, job_id)

    def submit_sweep(
        self,
        axes: Mapping[str, Iterable[object]],
        command: "str | Sequence[str] | Submission | None" = None,
        *,
        job_file: str | os.PathLike[str] | None = None,
        request_id: str | None = None,
        **keys: object,
    ) -> Sweep:
        """Like `submit`, with a job for each combination of `axes`, such as `{"lr": [0.1, 0.01]}`."""
        submission = _submission(command, job_file, keys)
        request = job_service_pb2.CreateSweepRequest(spec=submission.spec, request_id=request_id or "")
        for name, values in axes.items():
            request.axes.add(name=name, values=_texts_of(name, values))
        sweep_id = self._create(self._session.jobs.CreateSweep, request, request.spec, submission.workdir)
        return Sweep(self._session, sweep_id)

    def submit_search(
        self,
        space: Mapping[str, Iterable[object]],
        command: "str | Sequence[str] | Submission | None" = None,
        *,
        trials: int | None = None,
        at_once: int | None = None,
        by: str | None = None,
        stop_early: str | None = None,
        highest_is_best: bool | None = None,
        min_reports: int | None = None,
        job_file: str | os.PathLike[str] | None = None,
        request_id: str | None = None,
        **keys: object,
    ) -> Sweep:
        """A sweep whose values the cluster chooses from a `space`, such as `{"lr": "log:1e-5..1e-1"}`.

        It optimises the metric `by`, or else the one that `stop_early` names, or else val_loss or loss.
        """
        from elastrain.base import search_space

        submission = _submission(command, job_file, keys)
        axes = [
            search_space.read_axis(name, values)
            if isinstance(values, str)
            else search_space.choice_of(name, _texts_of(name, values))
            for name, values in space.items()
        ]
        search = search_space.asked_for(axes, trials, at_once, by, stop_early, highest_is_best, min_reports)
        request = job_service_pb2.CreateSearchRequest(
            spec=submission.spec, search=search, request_id=request_id or ""
        )
        sweep_id = self._create(self._session.jobs.CreateSearch, request, request.spec, submission.workdir)
        return Sweep(self._session, sweep_id)

    def shell(
        self,
        command: str | Sequence[str] | None = None,
        *,
        job_file: str | os.PathLike[str] | None = None,
        **keys: object,
    ) -> Job:
        """Like `submit`, for a shell. Its command, by default bash, starts when `Job.attach` joins it."""
        return self.submit(_submission(command, job_file, keys, "shell"))

    def notebook(self, *, job_file: str | os.PathLike[str] | None = None, **keys: object) -> Job:
        """Like `submit`, for JupyterLab. `Job.notebook_url` leads to it."""
        return self.submit(_submission(None, job_file, keys, "notebook"))

    def tensorboard(self, jobs: "Iterable[str | int | Job | Sweep]", *, port: int = 0) -> "TensorBoard":
        """Start a live TensorBoard of jobs and sweeps on this machine. A search's later trials appear too."""
        from elastrain.sdk.tensorboard.board import TensorBoard

        texts = [str(getattr(each, "id", each)) for each in ([jobs] if isinstance(jobs, str) else jobs)]
        sweeps = [self.sweep(text) for text in texts if is_sweep(text)]
        singles = [self.job(text) for text in texts if not is_sweep(text)]

        def statuses() -> list[JobStatus]:
            return [job for sweep in sweeps for job in sweep.jobs()] + [job.status() for job in singles]

        return TensorBoard(self._session, statuses, port)

    def _create(
        self, create: Callable[[Any], Any], request: Any, spec: job_pb2.JobSpec, workdir: Path
    ) -> str:
        request.request_id = request.request_id or os.urandom(16).hex()  # so that a retry makes no second job
        with tracing.span("client", "submit"):
            naming.resolve_earlier_jobs(self._session, spec)
            request.validate_only = True  # a refusal should not come after a long upload
            self._session.call(create, request)
            self._session.give_files(spec, workdir)
            request.validate_only = False
            return str(self._session.call(create, request).id)

    def job(self, job_id: str | int) -> Job:
        """By its id, or by the name of one of your jobs, or the start of that name."""
        return Job(self._session, naming.id_of_job(self._session, str(job_id)))

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep(self._session, sweep_id)

    def jobs(
        self,
        *,
        user: str = "",
        active: bool = False,
        limit: int | None = None,
        sweep: str = "",
        state: str | Iterable[str] = (),
        since: "datetime | None" = None,
        tags: str | Iterable[str] = (),
    ) -> list[JobStatus]:
        """Newest first: those in any such `state`, submitted `since` then, and with all of these `tags`."""
        request = job_service_pb2.ListJobsRequest(
            user=user,
            active_only=active,
            sweep_id=sweep,
            states=map(_state, _listed(state)),
            tags=_listed(tags),
        )
        if since:
            request.since_time.FromDatetime(since.astimezone())
        return self._session.list_jobs(request, limit)

    def compare(
        self,
        jobs: "Iterable[str | int | Job | JobStatus | Sweep]",
        by: str | None = None,
        *,
        highest_first: bool | None = None,
    ) -> "Comparison":
        """Rank any jobs and sweeps, and find what differs: flags, settings, inputs, code and libraries."""
        from elastrain.sdk.comparison import compare_jobs

        texts = [str(getattr(each, "id", each)) for each in ([jobs] if isinstance(jobs, str) else jobs)]
        found = [
            job
            for text in texts
            for job in (self.sweep(text).jobs() if is_sweep(text) else [self.job(text).status()])
        ]
        return compare_jobs(self._session, found, by, highest_first)

    def cancel_jobs_of(self, user: str) -> list[Job]:
        """All of their jobs and searches that have not ended. Another user's need an admin."""
        request = job_service_pb2.CancelUserJobsRequest(user=user)
        return [
            Job(self._session, each)
            for each in self._session.call(self._session.jobs.CancelUserJobs, request).job_ids
        ]

    def events(self, job_id: str | int | None = None, *, last: int | None = None) -> list[JobEvent]:
        """Oldest first: all of them, or the `last` ones, which can be 1,000 at most."""
        request = job_service_pb2.ListEventsRequest(parent=f"jobs/{job_id}" if job_id else "", page_size=1000)
        if last:
            request.page_size, request.newest = last, True
            return list(map(_event, self._session.call(self._session.jobs.ListEvents, request).events))
        return [
            _event(event)
            for page in self._session.pages(self._session.jobs.ListEvents, request)
            for event in page.events
        ]

    def follow_events(self, job_id: str | int | None = None, *, last: int = 10) -> Iterator[JobEvent]:
        """The `last` events, and then each new one. With a job, it stops at that job's end."""
        parent = f"jobs/{job_id}" if job_id else ""
        request = job_service_pb2.ListEventsRequest(parent=parent, page_size=max(last, 1), newest=True)
        events = self._session.call(self._session.jobs.ListEvents, request).events
        yield from map(_event, events if last else [])
        request.page_size, request.newest, request.wait.seconds = 1000, False, 15
        has_ended = bool(job_id and self.job(job_id).status().ended)
        while True:
            request.after_id = events[-1].id if events else request.after_id
            request.wait.seconds *= not has_ended
            events = self._session.call(self._session.jobs.ListEvents, request).events
            yield from map(_event, events)
            if has_ended or (job_id and any(event.type == Event.TYPE_JOB_ENDED for event in events)):
                return

    def usage(
        self, since: "datetime", until: "datetime", *, by: str | Iterable[str] = "total", user: str = ""
    ) -> "list[UsageRow]":
        """`by` is a period (`day`, `week`, `month` or `total`), a split, or one of each.

        The splits are `user`, which is the default, `job`, `tag`, `node` and `gpu-type`.
        """
        from elastrain.base.periods import boundaries, period_and_split
        from elastrain.sdk.usage import fetch_usage

        period, split = period_and_split(_listed(by))
        return fetch_usage(
            self._session, boundaries(since.astimezone(), until.astimezone(), period), user, split
        )

    @property
    def leases(self) -> "Leases":
        from elastrain.sdk.leases import Leases

        return Leases(self._session)

    def cluster(self) -> ClusterStatus:
        cluster = self._session.describe_cluster()
        scheme, host = (
            "https" if self._session.connection.authority else "http",
            split_address(self.address)[0],
        )
        return ClusterStatus(
            cluster.version,
            user_of(cluster.user),
            f"{scheme}://{join_address(host, cluster.dashboard_port)}/",
            cluster.uses_nats,
            cluster.nats_connected,
            cluster.unpublished_events,
        )

    def dashboard_url(self) -> str:
        return self.cluster().dashboard_url

    def whoami(self) -> User:
        return self.cluster().user


def _submission(
    command: object, job_file: str | os.PathLike[str] | None, keys: dict[str, object], interactive: str = ""
) -> "Submission":
    from elastrain.sdk.job_file import Submission

    if isinstance(command, Submission):
        if job_file or keys:
            raise InvalidInputError("A Submission is complete. Give it no job file and no keys.")
        return command
    return Submission.read(job_file, {"command": command, **naming.with_ids(keys)}, interactive=interactive)


def _listed(words: str | Iterable[str]) -> list[str]:
    texts = [words] if isinstance(words, str) else words
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def _state(name: str) -> "job_pb2.Job.State.ValueType":
    states = {key.removeprefix("STATE_").lower(): value for key, value in job_pb2.Job.State.items() if value}
    if name.lower() not in states:
        raise InvalidInputError(f'state: "{name[:40]}" is none of {", ".join(states)}.')
    return states[name.lower()]


def _texts_of(axis: str, values: object) -> list[str]:
    """A single text is read as `--sweep` reads it."""
    from elastrain.base import sweep

    if isinstance(values, str):
        return sweep.read_values(axis, values)
    if not isinstance(values, Iterable):
        raise InvalidInputError(f"sweep: {axis} needs a list of values.")
    some = list(itertools.islice(values, sweep.MAX_JOBS + 1))
    if len(some) > sweep.MAX_JOBS:
        raise InvalidInputError(f"sweep: {axis} has more values than the limit of {sweep.MAX_JOBS} jobs.")
    for value in (each for each in some if callable(each) or repr(each) == object.__repr__(each)):
        raise InvalidInputError(f"sweep: {axis}: a {type(value).__name__} has no text that a job could read.")
    return list(map(str, some))


def _event(event: Event) -> JobEvent:
    kind = Event.Type.Name(event.type) if event.type in Event.Type.values() else "unknown"
    return JobEvent(
        event.create_time.ToJsonString(),
        kind.removeprefix("TYPE_").lower(),
        event.job_id or None,
        event.message,
    )
