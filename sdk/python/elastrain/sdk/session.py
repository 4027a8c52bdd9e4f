"""The calls that a client and its handles make: with the login, with retries, and page by page."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from elastrain.base.errors import UnavailableError
from elastrain.base.home import Login
from elastrain.base.job_status import JobStatus, job_status
from elastrain.base.printable import plain
from elastrain.base.rpc.connection import Connection, patiently
from elastrain.base.units import format_duration
from elastrain.v1 import cluster_pb2, cluster_service_pb2, job_pb2, job_service_pb2
from elastrain.v1.cluster_service_pb2_grpc import ClusterServiceStub
from elastrain.v1.history_service_pb2_grpc import HistoryServiceStub
from elastrain.v1.job_service_pb2_grpc import JobServiceStub

if TYPE_CHECKING:
    from elastrain.base.blobs.transfer import Blobs

T = TypeVar("T")

_FIRST_CONTACT_SECONDS = 2.0  # a command against a cluster that is down should say so quickly
_FULL_DISK = re.compile(r"\bis full\b|No space left")


class Session:
    def __init__(self, login: Login, retry_seconds: float, on_remark: Callable[[str], None] | None) -> None:
        self.connection = Connection(*login)
        self.jobs = JobServiceStub(self.connection.channel)
        self.cluster = ClusterServiceStub(self.connection.channel)
        self.history = HistoryServiceStub(self.connection.channel)
        self.remark = on_remark or _log_warning
        self.on_transfer: Callable[[int, int], None] = lambda done_bytes, total_bytes: None
        self.retry_seconds = retry_seconds
        self._has_had_an_answer = False

    def call(self, method: Callable[[Any], T], request: Any) -> T:
        try:
            reply = patiently(lambda: method(request), _FIRST_CONTACT_SECONDS)
        except UnavailableError as error:
            # A restart passes by itself, but a disk stays full until somebody is told.
            if not self._has_had_an_answer or _FULL_DISK.search(str(error)):
                raise
            self.remark(f"{error} Trying again for up to {format_duration(self.retry_seconds)}.")
            reply = patiently(lambda: method(request), self.retry_seconds)
        self._has_had_an_answer = True
        return reply

    def pages(self, method: Callable[[Any], Any], request: Any) -> Iterator[Any]:
        while True:
            page = self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def describe_cluster(self) -> cluster_pb2.Cluster:
        return self.call(self.cluster.GetCluster, cluster_service_pb2.GetClusterRequest())

    def list_jobs(
        self, request: job_service_pb2.ListJobsRequest, limit: int | None = None
    ) -> list[JobStatus]:
        request.page_size = min(limit or 500, 500)
        found: list[JobStatus] = []
        for page in self.pages(self.jobs.ListJobs, request):
            found += map(job_status, page.jobs)
            if limit and len(found) >= limit:
                break
        return found[:limit]

    def blobs(self, parent: str) -> "Blobs":
        from elastrain.base.blobs.transfer import Blobs

        return Blobs(self.connection, parent, self.on_transfer)

    def give_files(self, spec: job_pb2.JobSpec, workdir: Path) -> None:
        """Uploads them, and notes in the spec which they are and where they came from."""
        from elastrain.sdk.files.git_state import git_state

        spec.ClearField("git")
        if state := git_state(workdir):
            spec.git.CopyFrom(state)
        spec.workdir_digest = self.upload(workdir)

    def upload(self, workdir: Path) -> str:
        """Returns the folder's digest."""
        from elastrain.sdk.files.upload import select_upload

        upload = select_upload(workdir)
        for sentence in upload.remarks():
            self.remark(sentence)
        digest, sources = upload.blobs()
        self.call(self.blobs("users/me").send, sources)
        return digest


def _log_warning(sentence: str) -> None:
    import logging

    logging.getLogger("elastrain").warning(plain(sentence))
