"""The Python SDK. The command line is built on it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from elastrain import job_spec, tracing
from elastrain.errors import InvalidInputError, PermissionDeniedError, UnavailableError
from elastrain.home import find_login
from elastrain.job_status import JobStatus, NodeStatus, job_status, node_status
from elastrain.rpc.connection import Connection, patiently
from elastrain.v1 import cluster_pb2, cluster_service_pb2, job_pb2, job_service_pb2
from elastrain.v1.cluster_service_pb2_grpc import ClusterServiceStub
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_service_pb2_grpc import JobServiceStub

if TYPE_CHECKING:
    from elastrain.job_file import Submission

T = TypeVar("T")

_SHORT_PATIENCE_SECONDS = 2.0  # a command against a cluster that is down should say so quickly
_LONG_PATIENCE_SECONDS = 120.0  # once the cluster has answered, outlast a restart of the job manager


@dataclass(frozen=True)
class User:
    name: str
    admin: bool
    quota: int | None
    weight: float
    revoked: bool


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
        from elastrain.job_file import as_values, read_submission

        values = as_values({"command": command, **keys})
        submission = read_submission(Path(job_file) if job_file else None, values)
        return self._submit(submission, request_id, _warn)

    def _submit(
        self, submission: "Submission", request_id: str | None, remark: Callable[[str], None]
    ) -> "Job":
        from elastrain.files.transfer import Blobs
        from elastrain.files.upload import select_upload

        request = job_service_pb2.CreateJobRequest(
            job=job_pb2.Job(spec=submission.spec), request_id=request_id or os.urandom(16).hex()
        )
        with tracing.span("client", "submit"):
            # Ask first, so that a refusal does not come after a long upload.
            self._call(
                self._jobs.CreateJob, job_service_pb2.CreateJobRequest(job=request.job, validate_only=True)
            )
            upload = select_upload(submission.workdir)
            for sentence in upload.remarks():
                remark(sentence)
            request.job.spec.workdir_digest, sources = upload.blobs()
            self._call(Blobs(self._connection, "users/me").send, sources)
            return Job(self, self._call(self._jobs.CreateJob, request).id)

    def job(self, job_id: str | int) -> "Job":
        return Job(self, str(job_id))

    def jobs(self, *, user: str = "", active: bool = False, limit: int | None = None) -> list[JobStatus]:
        """Newest first."""
        request = job_service_pb2.ListJobsRequest(
            user=user, active_only=active, page_size=min(limit or 500, 500)
        )
        found: list[JobStatus] = []
        for page in self._pages(self._jobs.ListJobs, request):
            found += map(job_status, page.jobs)
            if limit and len(found) >= limit:
                break
        return found[:limit]

    def events(self, job_id: str | int | None = None) -> list[JobEvent]:
        """Oldest first."""
        request = job_service_pb2.ListEventsRequest(parent=f"jobs/{job_id}" if job_id else "", page_size=1000)
        return [
            JobEvent(
                time=event.create_time.ToJsonString(),
                type=Event.Type.Name(event.type).removeprefix("TYPE_").lower(),
                job=event.job_id or None,
                message=event.message,
            )
            for page in self._pages(self._jobs.ListEvents, request)
            for event in page.events
        ]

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
        self, name: str, *, quota: int | None = None, weight: float = 1.0, admin: bool = False
    ) -> str:
        """Returns the new user's token, which cannot be read again."""
        user = cluster_pb2.User(quota=quota, weight=weight, admin=admin)
        return self._cluster.CreateUser(cluster_service_pb2.CreateUserRequest(user_id=name, user=user)).token

    def set_quota(self, name: str, quota: int | None) -> User:
        """None lifts the quota."""
        return self._update_user(cluster_pb2.User(name=f"users/{name}", quota=quota), "quota")

    def set_weight(self, name: str, weight: float) -> User:
        return self._update_user(cluster_pb2.User(name=f"users/{name}", weight=weight), "weight")

    def revoke_user(self, name: str) -> User:
        request = cluster_service_pb2.RevokeUserRequest(name=f"users/{name}")
        return _user(self._call(self._cluster.RevokeUser, request))

    def _update_user(self, user: cluster_pb2.User, field: str) -> User:
        request = cluster_service_pb2.UpdateUserRequest(user=user)
        request.update_mask.paths.append(field)
        return _user(self._call(self._cluster.UpdateUser, request))

    def _call(self, method: Callable[[Any], T], request: Any) -> T:
        reply = patiently(lambda: method(request), self._patience)
        self._patience = _LONG_PATIENCE_SECONDS
        return reply

    def _pages(self, method: Callable[[Any], Any], request: Any) -> Iterator[Any]:
        while True:
            page = self._call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


class Job:
    """A handle on one job. Get one from `Client.submit` or `Client.job`."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id
        self._name = f"jobs/{job_id}"
        self._client = client
        self._stub = client._jobs

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._client.address}>"

    def status(self) -> JobStatus:
        return job_status(
            self._client._call(self._stub.GetJob, job_service_pb2.GetJobRequest(name=self._name))
        )

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job has ended, whichever way. Raises TimeoutError after `timeout` seconds."""
        return self._wait_until(lambda status: status.ended, timeout)

    def cancel(self, *, wait: bool = True) -> JobStatus:
        job = self._client._call(self._stub.CancelJob, job_service_pb2.CancelJobRequest(name=self._name))
        return self.wait() if wait else job_status(job)

    def pause(self, *, wait: bool = True) -> JobStatus:
        """Stop the job and free its devices. A job inside `fit` saves a checkpoint first."""
        job = self._client._call(self._stub.PauseJob, job_service_pb2.PauseJobRequest(name=self._name))
        if not wait:
            return job_status(job)
        stopping = {worker.id for worker in job.workers}
        while stopping & {worker.id for worker in job.workers}:
            job = self._next_version(job.etag, 10)
        return job_status(job)

    def resume(self) -> JobStatus:
        request = job_service_pb2.ResumeJobRequest(name=self._name)
        return job_status(self._client._call(self._stub.ResumeJob, request))

    def resize(self, workers: int | str) -> JobStatus:
        """Set the job's size, or its range such as `"1..4"`. The change follows in the background."""
        from elastrain.job_file import read_workers
        from elastrain.yaml_file import Value

        low, high = read_workers(Value(str(workers), "workers"))
        request = job_service_pb2.ResizeJobRequest(name=self._name, min_workers=low, max_workers=high)
        return job_status(self._client._call(self._stub.ResizeJob, request))

    def run_again(self, workers: int | str) -> "Job":
        """A new job of yours with the same files, settings and seed, at another size."""
        from elastrain.job_file import read_workers
        from elastrain.yaml_file import Value

        original = self._client._call(self._stub.GetJob, job_service_pb2.GetJobRequest(name=self._name))
        if original.user != self._client.whoami().name:
            raise PermissionDeniedError(f"Job {self.id} belongs to {original.user}, and so do its files.")
        request = job_service_pb2.CreateJobRequest(job=original, request_id=os.urandom(16).hex())
        spec = request.job.spec
        spec.min_workers, spec.max_workers = read_workers(Value(str(workers), "workers"))
        del spec.after[:]
        return Job(self._client, self._client._call(self._stub.CreateJob, request).id)

    def set_priority(self, priority: str) -> JobStatus:
        """`low`, `normal`, `high` or, from an admin, `urgent`."""
        if (value := job_spec.PRIORITIES.get(priority.strip().lower())) is None:
            raise InvalidInputError(f'"{priority}" is not a priority. Write low, normal, high or urgent.')
        request = job_service_pb2.PrioritizeJobRequest(name=self._name, priority=value)
        return job_status(self._client._call(self._stub.PrioritizeJob, request))

    def logs(self, *, follow: bool = False) -> Iterator[bytes]:
        """The job's output in chunks. `follow` goes on until the job ends."""
        request = job_service_pb2.ReadLogRequest(name=self._name, follow=follow)
        while True:
            self.status()  # waits for a job manager that is restarting
            try:
                for reply in self._stub.ReadLog(request):
                    request.offset_bytes += len(reply.data)
                    yield reply.data
                return
            except UnavailableError:
                continue

    def download_outputs(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the job's outputs under `folder`, and return the files' paths."""
        from elastrain.files.transfer import Blobs

        request = job_service_pb2.GetOutputsRequest(name=self._name)
        entries = self._client._call(self._stub.GetOutputs, request).entries
        blobs = Blobs(self._client._connection, self._name)
        try:
            if entries:
                self._client._call(lambda root: blobs.unpack(entries, root), Path(folder))
        except OSError as error:
            raise InvalidInputError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
        return [Path(folder, entry.path) for entry in entries if entry.digest]

    def _wait_until(self, done: Callable[[JobStatus], bool], timeout: float | None) -> JobStatus:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        job = self._next_version("", 0)
        while not done(status := job_status(job)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {self.id} is still {status.state}: {status.reason}")
            job = self._next_version(job.etag, min(deadline - time.monotonic(), 10))
        return status

    def _next_version(self, etag: str, seconds: float) -> job_pb2.Job:
        request = job_service_pb2.WaitJobRequest(name=self._name, etag=etag)
        request.timeout.FromMilliseconds(round(seconds * 1000))
        return self._client._call(self._stub.WaitJob, request)


def _user(user: cluster_pb2.User) -> User:
    return User(
        user.id, user.admin, user.quota if user.HasField("quota") else None, user.weight, user.revoked
    )


def _warn(sentence: str) -> None:
    import logging

    logging.getLogger("elastrain").warning(sentence)
