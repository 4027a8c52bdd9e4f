"""One worker's life on this node, from fetching its files to reporting its end. Each has a thread."""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from elastrain import job_spec, tracing
from elastrain.errors import AuthenticationError, ElastrainError, UnavailableError
from elastrain.files.job_folders import CHECKPOINT, OUTPUT, JobFolders
from elastrain.files.listing import Source, digest_of
from elastrain.files.transfer import Blobs
from elastrain.rpc.connection import Connection
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.folder_pb2 import Folder
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain.worker_settings import WorkerSettings
from elastrain_node_daemon.environment import command_of, environment_of
from elastrain_node_daemon.ports import free_ports
from elastrain_node_daemon.process_tree import ProcessTree

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05
_LOG_CHUNK_BYTES = 1024 * 1024


@dataclass(frozen=True)
class NodeContext:
    connection: Connection
    host: str
    grace_seconds: float
    detaching: threading.Event
    """Set when the daemon exits and leaves its workers running."""


class _Detached(Exception):
    pass


class Worker:
    def __init__(self, folder: Path, assignment: pb.Assignment | None, node: NodeContext) -> None:
        """Without an assignment it is a stale worker, left by an earlier daemon, and is only ended."""
        self._folder = folder
        self._folders = JobFolders(folder)
        self._tree = ProcessTree(folder)
        self._node = node
        self._stub = NodeServiceStub(node.connection.channel)
        self._assignment = assignment or pb.Assignment()
        self._changed = threading.Event()
        self._must_stop = False
        self._log_offset = 0
        self.is_stale = assignment is None
        self.thread = threading.Thread(target=self._run, name=f"worker-{folder.name}", daemon=True)

    def update(self, assignment: pb.Assignment | None) -> None:
        self._assignment = assignment or self._assignment
        self.is_stale |= assignment is None
        if self._stopping:
            self._tree.stop()  # from here too, since the thread may be waiting for the job manager
        self._changed.set()

    def stop(self) -> None:
        self._must_stop = True
        self.update(self._assignment)

    @property
    def _stopping(self) -> bool:
        return self.is_stale or self._must_stop or self._assignment.stop

    def _run(self) -> None:
        with contextlib.suppress(_Detached):
            end = self._live()
            if not self.is_stale:
                self._report(pb.ReportWorkerRequest(exit=end))
            _remove(self._folder)

    def _live(self) -> pb.WorkerExit:
        try:
            end = self._start() or self._watch()
            if not self.is_stale and self._assignment.rank == 0 and self._tree.was_started:
                self._store_files(end)
        except _Detached:
            raise
        except Exception as error:  # without a report, the job would hold its devices for ever
            if self._node.detaching.is_set():
                raise _Detached from None
            log.exception("Worker %s could not be looked after", self._assignment.worker_id)
            while self._tree.is_alive():
                self._tree.stop()
                self._rest(_POLL_SECONDS)
            return pb.WorkerExit(node_error=f"Its node failed to look after it: {error!r}.")
        return end

    def _start(self) -> pb.WorkerExit | None:
        """None once the process exists."""
        if self._tree.was_started:
            return None
        assignment = self._assignment
        try:
            with tracing.continued_span(
                "node", "start worker", assignment.traceparent, job=assignment.job_id
            ):
                if not self._stopping:
                    self._fetch_files()
                    self._await_peers()
                if self._stopping:
                    return pb.WorkerExit(stopped=True)
                self._launch()
        except OSError as error:
            return pb.WorkerExit(node_error=f"The node could not start it: {error.strerror}.")
        except ElastrainError as error:
            return pb.WorkerExit(node_error=f"The node could not start it. {error}")
        return None

    def _fetch_files(self) -> None:
        assignment, folders = self._assignment, self._folders
        uploads = Blobs(self._node.connection, f"users/{assignment.user}")
        own = Blobs(self._node.connection, f"jobs/{assignment.job_id}")
        kept = (CHECKPOINT, OUTPUT) if assignment.rank == 0 else (CHECKPOINT,)

        def fetch() -> None:
            _remove(self._folder)
            self._folder.mkdir(mode=0o700)
            folders.output.mkdir()
            folders.checkpoint.mkdir()
            uploads.unpack(uploads.read_folder(assignment.spec.workdir_digest), folders.work)
            folders.remember_upload()
            carried = own.read_folder(assignment.carried_digest)
            own.unpack([entry for entry in carried if entry.path.split("/")[0] in kept], folders.root)

        self._persistently(fetch)

    def _await_peers(self) -> None:
        if job_spec.is_live(self._assignment.spec):
            return
        self._report(
            pb.ReportWorkerRequest(peer=pb.Peer(host=self._node.host, ports=free_ports(self._node.host, 2)))
        )
        while not (self._assignment.peers or self._stopping):
            self._rest(1.0)

    def _launch(self) -> None:
        assignment = self._assignment
        settings = WorkerSettings(
            job_manager=self._node.connection.address,
            token=assignment.token,
            group_secret=assignment.group_secret,
            job_id=assignment.job_id,
            worker_id=assignment.worker_id,
            is_chief=assignment.rank == 0,
            host=self._node.host,
            logical_workers=assignment.spec.logical_workers,
            exact=assignment.spec.exact,
            checkpoint_seconds=assignment.spec.checkpoint_interval.ToMilliseconds() / 1000,
            traceparent=tracing.current_traceparent(),
        )
        settings.save(self._folder)
        env = environment_of(assignment, os.environ, self._folders, settings)
        self._tree.start(command_of(assignment), env, self._folders.work, self._node.grace_seconds)

    def _watch(self) -> pb.WorkerExit:
        reported = False
        while True:
            alive = self._tree.is_alive()
            if self._stopping:
                self._tree.stop()
            if not reported and self._tree.pid:
                self._report(pb.ReportWorkerRequest(pid=self._tree.pid))
                reported = True
            if self._send_log():
                continue
            if not alive:
                return self._tree.outcome()
            self._rest(_POLL_SECONDS)

    def _send_log(self) -> bool:
        """True if there was anything to send. The process writes to a file, so it never waits for this."""
        if self.is_stale or not self._tree.log.exists():
            return False
        with self._tree.log.open("rb") as file:
            file.seek(self._log_offset)
            data = file.read(_LOG_CHUNK_BYTES)
        if not data:
            return False
        request = pb.AppendLogRequest(
            worker_id=self._assignment.worker_id, offset_bytes=self._log_offset, data=data
        )
        try:
            self._log_offset = self._persistently(lambda: self._stub.AppendLog(request)).size_bytes
        except ElastrainError as error:
            log.warning("The log of worker %s was refused: %s", self._assignment.worker_id, error)
            self._rest(1.0)
            return False
        return True

    def _store_files(self, end: pb.WorkerExit) -> None:
        def store() -> None:
            changes = self._folders.changes()
            folder = Folder(entries=changes.entries)
            sources: dict[str, Source] = {}
            for entry in folder.entries:
                if entry.path in changes.files:
                    entry.digest = digest_of(self._folder / entry.path)
                    sources[entry.digest] = self._folder / entry.path
            content = folder.SerializeToString()
            Blobs(self._node.connection, f"jobs/{self._assignment.job_id}").send(
                sources | {digest_of(content): content}
            )
            end.files_digest = digest_of(content)

        try:
            self._persistently(store)
        except (OSError, ElastrainError) as error:
            if self.is_stale:
                return
            rescued = self._folder.parent.parent / f"unsent-job-{self._assignment.job_id}-{self._folder.name}"
            self._folder.rename(rescued)
            end.node_error = f"Its files could not be stored ({error}). They are on its node, in {rescued}."

    def _report(self, request: pb.ReportWorkerRequest) -> None:
        request.worker_id = self._assignment.worker_id
        while not self.is_stale:
            try:
                self._persistently(lambda: self._stub.ReportWorker(request))
                return
            except ElastrainError as error:  # the next assignments tell whether the worker is stale
                log.warning("A report on worker %s was refused: %s", request.worker_id, error)
                self._rest(1.0)

    def _persistently(self, call: Callable[[], T]) -> T:
        while True:
            if self._node.detaching.is_set():
                raise _Detached
            try:
                return call()
            except (UnavailableError, AuthenticationError):
                if self.is_stale:
                    raise
                time.sleep(0.2)

    def _rest(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()
        if self._node.detaching.is_set():
            raise _Detached


def _remove(folder: Path) -> None:
    """Even if the job left folders without write permission."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
