"""The Python SDK. The command line is built on it."""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base import job_spec, tracing
from elastrain.base.errors import InvalidInputError, NotFoundError, UnavailableError
from elastrain.base.home import find_login
from elastrain.base.job_status import JobStatus, NodeStatus, job_status, node_status
from elastrain.base.printable import plain
from elastrain.base.rpc.connection import Connection, patiently
from elastrain.base.rpc.wire import join_address, split_address
from elastrain.base.units import format_duration, is_sweep
from elastrain.sdk.handles import Job, Sweep, choose_by_name
from elastrain.v1 import cluster_pb2, cluster_service_pb2, job_pb2, job_service_pb2
from elastrain.v1.cluster_service_pb2_grpc import ClusterServiceStub
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_service_pb2_grpc import JobServiceStub

if TYPE_CHECKING:
    from elastrain.sdk.job_file import Submission

T = TypeVar("T")

_SHORT_PATIENCE_SECONDS = 2.0  # a command against a cluster that is down should say so quickly
_LONG_PATIENCE_SECONDS = 120.0  # once the cluster has answered, outlast a restart of the job manager
_FULL_DISK = re.compile(r"\bis full\b|No space left")


@dataclass(frozen=True)
class User:
    name: str
    admin: bool
    quota: int | None
    weight: float
    revoked: bool
    expires_at: str | None = None


@dataclass(frozen=True)
class JobEvent:
    time: str
    type: str
    job: str | None
    message: str


class Client:
    """A connection to a cluster. With no arguments it uses the same login as the command line."""

    def __init__(self, address: str | None = None, token: str | None = None) -> None:
        self._connection = Connection(*find_login(address, token))
        self._jobs = JobServiceStub(self._connection.channel)
        self._cluster = ClusterServiceStub(self._connection.channel)
        self._patience = _SHORT_PATIENCE_SECONDS
        self._restart_seconds = _LONG_PATIENCE_SECONDS
        self._on_transfer: Callable[[int, int], None] = lambda done_bytes, total_bytes: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @property
    def address(self) -> str:
        return self._connection.address

    def submit(
        self,
        command: str | Sequence[str] | None = None,
        *,
        job_file: str | os.PathLike[str] | None = None,
        request_id: str | None = None,
        **keys: object,
    ) -> "Job":
        """Upload the working directory and queue a job.

        `keys` are those of a job file, such as `workers="1..4"`, and override the ones in `job_file`.
        A second submit with the same `request_id` returns the first one's job.
        """
        return self._submit(_submission(job_file, {"command": command, **keys}), request_id, _warn)

    def submit_sweep(
        self,
        axes: Mapping[str, Iterable[object]],
        command: str | Sequence[str] | None = None,
        *,
        job_file: str | os.PathLike[str] | None = None,
        request_id: str | None = None,
        **keys: object,
    ) -> Sweep:
        """Like `submit`, with a job for each combination of `axes`, such as `{"lr": [0.1, 0.01]}`."""
        submission = _submission(job_file, {"command": command, **keys})
        texts = {name: _texts_of(name, values) for name, values in axes.items()}
        return self._submit_sweep(submission, texts, request_id, _warn)

    def _submit(self, submission: "Submission", request_id: str | None, remark: Callable[[str], None]) -> Job:
        request = job_service_pb2.CreateJobRequest(
            job=job_pb2.Job(spec=submission.spec), request_id=request_id or ""
        )
        return Job(
            self, self._create(self._jobs.CreateJob, request, request.job.spec, submission.workdir, remark)
        )

    def _submit_sweep(
        self,
        submission: "Submission",
        axes: Mapping[str, Sequence[str]],
        request_id: str | None,
        remark: Callable[[str], None],
    ) -> Sweep:
        request = job_service_pb2.CreateSweepRequest(spec=submission.spec, request_id=request_id or "")
        request.axes.extend(
            job_service_pb2.SweepAxis(name=name, values=values) for name, values in axes.items()
        )
        return Sweep(
            self, self._create(self._jobs.CreateSweep, request, request.spec, submission.workdir, remark)
        )

    def _create(
        self,
        create: Callable[[Any], Any],
        request: Any,
        spec: job_pb2.JobSpec,
        workdir: Path,
        remark: Callable[[str], None],
    ) -> str:
        from elastrain.base.blobs.transfer import Blobs
        from elastrain.sdk.files.upload import select_upload

        request.request_id = request.request_id or os.urandom(16).hex()  # so that a retry makes no second job
        with tracing.span("client", "submit"):
            spec.after[:] = dict.fromkeys(job_id for text in spec.after for job_id in self._ids_of(text))
            request.validate_only = True  # a refusal should not come after a long upload
            self._call(create, request)
            upload = select_upload(workdir)
            for sentence in upload.remarks():
                remark(sentence)
            spec.workdir_digest, sources = upload.blobs()
            self._call(Blobs(self._connection, "users/me", self._on_transfer).send, sources)
            request.validate_only = False
            return str(self._call(create, request).id)

    def _ids_of(self, text: str) -> list[str]:
        """For `after`, which takes what `wait` takes."""
        try:
            return [job.id for job in self.sweep(text).jobs()] if is_sweep(text) else [self.job(text).id]
        except (NotFoundError, InvalidInputError) as error:
            raise InvalidInputError(f"after: {error}") from None

    def job(self, job_id: str | int) -> Job:
        """By its id, or by the name of one of your jobs, or the start of that name."""
        text = str(job_id)
        if text.isascii() and text.isdecimal():
            return Job(self, text)
        candidates = self._list_jobs(
            job_service_pb2.ListJobsRequest(user=self.whoami().name, name_prefix=text), 1000
        )
        return Job(self, choose_by_name(text, candidates if text else []).id)

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep(self, sweep_id)

    def jobs(
        self, *, user: str = "", active: bool = False, limit: int | None = None, sweep: str = ""
    ) -> list[JobStatus]:
        """Newest first."""
        return self._list_jobs(
            job_service_pb2.ListJobsRequest(user=user, active_only=active, sweep_id=sweep), limit
        )

    def _list_jobs(self, request: job_service_pb2.ListJobsRequest, limit: int | None) -> list[JobStatus]:
        request.page_size = min(limit or 500, 500)
        found: list[JobStatus] = []
        for page in self._pages(self._jobs.ListJobs, request):
            found += map(job_status, page.jobs)
            if limit and len(found) >= limit:
                break
        return found[:limit]

    def events(self, job_id: str | int | None = None, *, last: int | None = None) -> list[JobEvent]:
        """Oldest first: all of them, or the `last` ones, which can be 1,000 at most."""
        request = job_service_pb2.ListEventsRequest(parent=f"jobs/{job_id}" if job_id else "", page_size=1000)
        if last:
            request.page_size, request.newest = last, True
            return list(map(_event, self._call(self._jobs.ListEvents, request).events))
        return [
            _event(event) for page in self._pages(self._jobs.ListEvents, request) for event in page.events
        ]

    def follow_events(self, job_id: str | int | None = None, *, last: int = 10) -> Iterator[JobEvent]:
        """The `last` events, and then each new one. With a job, it stops at that job's end."""
        parent = f"jobs/{job_id}" if job_id else ""
        request = job_service_pb2.ListEventsRequest(parent=parent, page_size=max(last, 1), newest=True)
        events = self._call(self._jobs.ListEvents, request).events
        yield from map(_event, events if last else [])
        request.page_size, request.newest, request.wait.seconds = 1000, False, 15
        has_ended = bool(job_id and self.job(job_id).status().ended)
        while True:
            request.after_id = events[-1].id if events else request.after_id
            request.wait.seconds *= not has_ended
            events = self._call(self._jobs.ListEvents, request).events
            yield from map(_event, events)
            if has_ended or (job_id and any(event.type == Event.TYPE_JOB_ENDED for event in events)):
                return

    def dashboard_url(self) -> str | None:
        port, host = self._describe_cluster().dashboard_port, split_address(self.address)[0]
        return (
            f"http{'s' if self._connection.authority else ''}://{join_address(host, port)}/" if port else None
        )

    def nodes(self) -> list[NodeStatus]:
        pages = self._pages(self._cluster.ListNodes, cluster_service_pb2.ListNodesRequest())
        return [node_status(node) for page in pages for node in page.nodes]

    def drain(self, node: str) -> NodeStatus:
        """Start no more workers on the node, and move off it those jobs that lose no work by that."""
        request = cluster_service_pb2.DrainNodeRequest(name=f"nodes/{node}")
        return node_status(self._call(self._cluster.DrainNode, request))

    def undrain(self, node: str) -> NodeStatus:
        request = cluster_service_pb2.UndrainNodeRequest(name=f"nodes/{node}")
        return node_status(self._call(self._cluster.UndrainNode, request))

    def join_token(self) -> str:
        return self._call(self._cluster.GetJoinToken, cluster_service_pb2.GetJoinTokenRequest()).token

    def whoami(self) -> User:
        return _user(self._describe_cluster().user)

    def _describe_cluster(self) -> cluster_pb2.Cluster:
        return self._call(self._cluster.GetCluster, cluster_service_pb2.GetClusterRequest())

    def users(self) -> list[User]:
        pages = self._pages(self._cluster.ListUsers, cluster_service_pb2.ListUsersRequest())
        return [_user(user) for page in pages for user in page.users]

    def add_user(
        self,
        name: str,
        *,
        quota: int | None = None,
        weight: float = 1.0,
        admin: bool = False,
        valid_seconds: float | None = None,
    ) -> str:
        """Returns the new user's token, which cannot be read again."""
        user = cluster_pb2.User(quota=quota, weight=weight, admin=admin, expire_time=_after(valid_seconds))
        return self._cluster.CreateUser(cluster_service_pb2.CreateUserRequest(user_id=name, user=user)).token

    def set_quota(self, name: str, quota: int | None) -> User:
        """None lifts the quota."""
        return self._update_user(cluster_pb2.User(name=f"users/{name}", quota=quota), "quota")

    def set_weight(self, name: str, weight: float) -> User:
        return self._update_user(cluster_pb2.User(name=f"users/{name}", weight=weight), "weight")

    def set_expiry(self, name: str, valid_seconds: float | None) -> User:
        """From now. None makes the token last until it is revoked."""
        return self._update_user(
            cluster_pb2.User(name=f"users/{name}", expire_time=_after(valid_seconds)), "expire_time"
        )

    def revoke_user(self, name: str) -> User:
        request = cluster_service_pb2.RevokeUserRequest(name=f"users/{name}")
        return _user(self._call(self._cluster.RevokeUser, request))

    def _update_user(self, user: cluster_pb2.User, field: str) -> User:
        request = cluster_service_pb2.UpdateUserRequest(user=user)
        request.update_mask.paths.append(field)
        return _user(self._call(self._cluster.UpdateUser, request))

    def _call(self, method: Callable[[Any], T], request: Any) -> T:
        try:
            reply = patiently(lambda: method(request), _SHORT_PATIENCE_SECONDS)
        except UnavailableError as error:
            # A restart passes by itself, but a disk stays full until somebody is told.
            if self._patience <= _SHORT_PATIENCE_SECONDS or _FULL_DISK.search(str(error)):
                raise
            _warn(f"{error} Trying again for up to {format_duration(self._patience)}.")
            reply = patiently(lambda: method(request), self._patience)
        self._patience = self._restart_seconds
        return reply

    def _pages(self, method: Callable[[Any], Any], request: Any) -> Iterator[Any]:
        while True:
            page = self._call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _submission(job_file: str | os.PathLike[str] | None, keys: dict[str, object]) -> "Submission":
    from elastrain.sdk.job_file import as_values, read_submission

    if (after := keys.get("after")) is not None:
        earlier = after if isinstance(after, list | tuple) else [after]
        keys["after"] = [each.id if isinstance(each, Job | Sweep | JobStatus) else each for each in earlier]
    return read_submission(Path(job_file) if job_file else None, as_values(keys))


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


def _user(user: cluster_pb2.User) -> User:
    quota = user.quota if user.HasField("quota") else None
    expires_at = user.expire_time.ToJsonString() if user.HasField("expire_time") else None
    return User(user.id, user.admin, quota, user.weight, user.revoked, expires_at)


def _event(event: Event) -> JobEvent:
    kind = Event.Type.Name(event.type) if event.type in Event.Type.values() else "unknown"
    return JobEvent(
        event.create_time.ToJsonString(),
        kind.removeprefix("TYPE_").lower(),
        event.job_id or None,
        event.message,
    )


def _after(seconds: float | None) -> Timestamp | None:
    if seconds is not None and not 0 <= seconds <= job_spec.MAX_DURATION_SECONDS:
        raise InvalidInputError("A token can be valid for up to 3650d.")
    return None if seconds is None else Timestamp(seconds=int(time.time() + seconds))


def _warn(sentence: str) -> None:
    import logging

    logging.getLogger("elastrain").warning(plain(sentence))
