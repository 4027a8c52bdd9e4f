"""Keeps a copy of one job's event files, and finds its new rows of metrics."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from elastrain.base.blobs.listing import on_disk
from elastrain.base.blobs.transfer import inside
from elastrain.base.errors import ConflictError, NotFoundError
from elastrain.base.job_status import JobStatus
from elastrain.sdk.session import Session
from elastrain.v1.event_pb2 import Event
from elastrain.v1.history_service_pb2 import ListMetricRowsRequest
from elastrain.v1.job_pb2 import MetricRow
from elastrain.v1.job_service_pb2 import GetOutputsRequest, ListEventsRequest
from elastrain.v1.tunnel_service_pb2 import ReadEventFilesRequest
from elastrain.v1.tunnel_service_pb2_grpc import TunnelServiceStub

_REPLIES_IN_A_ROUND = 32  # so that one job's long past does not keep the others waiting


class Mirror:
    """Files only ever grow in place, since TensorBoard keeps them open."""

    def __init__(self, session: Session, job: JobStatus, root: Path) -> None:
        self._session, self._name = session, f"jobs/{job.id}"
        label = " ".join([job.id, job.name, *map("=".join, job.parameters.items())])
        self.folder = root.resolve() / re.sub(r"[^\w .,=+-]", "_", label).encode()[:200].decode(
            errors="ignore"
        )
        self._sizes: dict[str, int] = {}
        self._stored_at: object = None
        self._rows_at: object = None
        self._page_token, self._rows_of_page, self._run = "", 0, job.run

    def copy_event_files(self, job: JobStatus) -> None:
        if job.state == "running" and job.workers:
            with contextlib.suppress(ConflictError, NotFoundError):  # it has just stopped
                self._copy_from_its_node()
        # What its earlier workers wrote, and its last words, are among its outputs.
        moment = job.state, job.workers[0].pid if job.workers else None
        is_settled = job.state != "running" or bool(job.workers)
        if job.started_at and is_settled and not job.files_expired and moment != self._stored_at:
            if job.state != "running" or self._stored_at or self._has_had_another_chief():
                self._copy_from_its_outputs()
            self._stored_at = moment

    def new_rows(self, job: JobStatus) -> Iterator[MetricRow]:
        if job.run != self._run:
            self._page_token, self._rows_of_page, self._run = "", 0, job.run
        if self._rows_at == (moment := (job.state, job.step, repr(job.metrics))) or not job.metrics:
            return
        while True:
            request = ListMetricRowsRequest(name=self._name, page_size=1000, page_token=self._page_token)
            page = self._session.history.ListMetricRows(request)
            yield from page.rows[self._rows_of_page :]
            if not page.next_page_token:
                self._rows_of_page, self._rows_at = len(page.rows), moment
                return
            self._page_token, self._rows_of_page = page.next_page_token, 0

    def _has_had_another_chief(self) -> bool:
        """Asking for a running job's outputs makes its node store them all, which is seldom needed."""
        pages = self._session.pages(
            self._session.jobs.ListEvents, ListEventsRequest(parent=self._name, page_size=1000)
        )
        return any(event.type == Event.TYPE_WORKER_ENDED for page in pages for event in page.events)

    def _copy_from_its_node(self) -> None:
        read = TunnelServiceStub(self._session.connection.channel).ReadEventFiles
        for _ in range(_REPLIES_IN_A_ROUND):
            parts = read(ReadEventFilesRequest(name=self._name, offsets_bytes=self._sizes)).parts
            for part in parts:
                self._extend(part.path, part.offset_bytes, part.data)
            if sum(len(part.data) for part in parts) < 1024**2:
                return

    def _copy_from_its_outputs(self) -> None:
        blobs = self._session.blobs(self._name)
        for entry in self._session.jobs.GetOutputs(GetOutputsRequest(name=self._name)).entries:
            is_wanted = entry.digest and "tfevents" in PurePosixPath(entry.path).name
            if is_wanted and entry.size_bytes > (offset := self._sizes.get(entry.path, 0)):
                path, entry.path = entry.path, "whole"
                with tempfile.TemporaryDirectory(dir=self.folder.parent.parent) as scratch:
                    blobs.unpack([entry], Path(scratch))
                    with Path(scratch, entry.path).open("rb") as whole:
                        whole.seek(offset)
                        while data := whole.read(1024**2):
                            self._extend(path, whole.tell() - len(data), data)

    def _extend(self, path: str, offset: int, data: bytes) -> None:
        if offset == self._sizes.get(path, 0):
            file = inside(self.folder, self.folder / on_disk(path))
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as appending:
                appending.write(data)
            self._sizes[path] = offset + len(data)
