"""One worker's life on this node, from fetching its files to reporting its end. Each has a thread."""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from elastrain import job_spec, tracing
from elastrain.errors import AuthenticationError, ElastrainError, UnavailableError
from elastrain.files.job_folders import CHECKPOINT, OUTPUT, JobFolders
from elastrain.files.transfer import Blobs
from elastrain.home import private_folder, write_private
from elastrain.rpc.connection import Connection
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_node_daemon import packages, relay
from elastrain_node_daemon.accounts import Accounts, hand_over, with_rights_of
from elastrain_node_daemon.environment import environment_of
from elastrain_node_daemon.log_reader import LogReader
from elastrain_node_daemon.ports import free_ports
from elastrain_node_daemon.process_tree import ProcessTree
from elastrain_node_daemon.results import has_no_results, store_results
from elastrain_node_daemon.watchdog import Watched

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05
_FULL_DISK_SECONDS = 5.0
_NEARLY_FULL_BYTES = 8 * 1024**2


@dataclass(frozen=True)
class NodeContext:
    connection: Connection
    host: str
    grace_seconds: float
    detaching: threading.Event
    """Set when the daemon exits and leaves its workers running."""
    package_cache: Path
    accounts: Accounts | None
    has_lost_any: Callable[[Collection[str]], bool]
    """Of these devices."""


class _Detached(Exception):
    pass


class Worker:
    def __init__(self, folder: Path, assignment: pb.Assignment | None, node: NodeContext) -> None:
        """Without an assignment it is a stale worker, left by an earlier daemon, and is only ended."""
        self._folder = folder
        self._tree = ProcessTree(folder)
        self._node = node
        self._stub = NodeServiceStub(node.connection.channel)
        self._assignment = assignment or pb.Assignment()
        self._changed = threading.Event()
        self._must_stop = False
        self._log = LogReader(self._tree.log, self._assignment.spec.secrets.values())
        self._log_offset = 0
        self._outputs_sent = 0
        self._sending_outputs = threading.Lock()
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
    def watched(self) -> Watched:
        assignment = self._assignment
        device_ids = [device.id for device in assignment.devices]
        return Watched(assignment.worker_id, device_ids, assignment.grant_bytes, self._tree)

    @property
    def _folders(self) -> JobFolders:
        return JobFolders(self._tree.job_root)

    @property
    def _account(self) -> int | None:
        path = self._folder / "account"
        return int(path.read_text()) if path.exists() else None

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
            end = self._start() or self._serve()
            if end.code and not end.stopped and self._found_disk_full():
                end.lost = True
            if not self.is_stale and self._assignment.rank == 0 and self._tree.was_started:
                self._store_files(end)
            if end.code and not end.stopped and self._node.has_lost_any(self.watched.device_ids):
                end.lost = True  # the card's fault, and not the job's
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

    def _found_disk_full(self) -> bool:
        """Through no fault of its own. A job that fills the disk would only do so again."""
        disk = shutil.disk_usage(self._folder)
        if disk.free > _NEARLY_FULL_BYTES:
            return False
        with with_rights_of(self._account):
            written = sum(status.st_size for status in self._folders.changes().files.values())
        return written < disk.total / 100

    def _start(self) -> pb.WorkerExit | None:
        """None once the process exists."""
        if self._tree.was_started:
            return None
        assignment = self._assignment
        try:
            with tracing.continued_span(
                "node", "start worker", assignment.traceparent, job=assignment.job_id
            ):
                if self._stopping:
                    return pb.WorkerExit(stopped=True)
                self._fetch_files()
                if self._account is not None:
                    hand_over(self._tree.job_root, self._account)
                installed = self._install_packages()
                self._await_peers()
                if self._stopping:
                    return pb.WorkerExit(stopped=True)
                self._launch(installed)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the node's trouble: the job is queued again
                log.warning("Worker %s cannot start: %s.", assignment.worker_id, error.strerror)
                until = time.monotonic() + _FULL_DISK_SECONDS
                while time.monotonic() < until and not self._stopping:
                    self._rest(until - time.monotonic())
                return pb.WorkerExit(lost=True)
            return pb.WorkerExit(node_error=f"The node could not start it: {error.strerror}.")
        except ElastrainError as error:
            if self._stopping:
                return pb.WorkerExit(stopped=True)
            return pb.WorkerExit(node_error=f"The node could not start it. {error}")
        return None

    def _fetch_files(self) -> None:
        assignment = self._assignment
        uploads = Blobs(self._node.connection, f"users/{assignment.user}")
        own = self._blobs
        kept = (CHECKPOINT, OUTPUT) if assignment.rank == 0 else (CHECKPOINT,)

        def fetch() -> None:
            _remove(self._folder)
            self._folder.mkdir(mode=0o700)
            if self._node.accounts:
                write_private(self._folder / "account", str(self._node.accounts.id_of(assignment.user)))
                private_folder(self._tree.job_root / "home")
                self._tree.job_root.chmod(0o700)
                self._folder.chmod(0o711)
            folders = self._folders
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

    def _install_packages(self) -> Path | None:
        if not (name := self._assignment.spec.requirements):
            return None
        work, account, cache = self._folders.work, self._account, self._node.package_cache
        if account is None:
            return packages.environment_for(work / name, cache, lambda: self._stopping, workdir=work)
        own = cache / f"account-{account}"
        return packages.environment_for(work / name, own, lambda: self._stopping, (account, account), work)

    def _launch(self, installed: Path | None) -> None:
        assignment, folders, inherited = self._assignment, self._folders, dict(os.environ)
        if self._account is not None:
            inherited |= {
                "HOME": str(folders.root / "home"),
                "USER": assignment.user,
                "LOGNAME": assignment.user,
            }
        env = environment_of(assignment, inherited, folders, tracing.current_traceparent(), installed)
        command = relay.command_of(assignment)
        self._tree.start(command, env, folders.work, self._node.grace_seconds, self._account)

    def _serve(self) -> pb.WorkerExit:
        node = self._node
        with relay.serving(self._tree.job_root, self._assignment, node.connection, node.host, self._account):
            return self._watch()

    def _watch(self) -> pb.WorkerExit:
        def wake_at_its_end() -> None:
            self._tree.wait()
            self._changed.set()

        threading.Thread(target=wake_at_its_end, daemon=True).start()
        reported = False
        while True:
            alive = self._tree.is_alive()
            if self._stopping:
                self._tree.stop()
            if not reported and self._tree.pid:
                self._report(pb.ReportWorkerRequest(pid=self._tree.pid))
                reported = True
            if self._assignment.outputs_request > self._outputs_sent and alive:
                self._outputs_sent = self._assignment.outputs_request
                threading.Thread(target=self._send_outputs, args=[self._outputs_sent], daemon=True).start()
            if self._send_log(is_complete=not alive):
                continue
            if not alive:
                return self._tree.outcome()
            self._rest(_POLL_SECONDS)

    def _send_log(self, *, is_complete: bool) -> bool:
        """True if there may be more to send."""
        start, data = self._log.read(self._log_offset, is_complete=is_complete)
        if self.is_stale or not data:
            return False
        request = pb.AppendLogRequest(
            worker_id=self._assignment.worker_id,
            offset_bytes=start,
            data=data,
            after_gap=start > self._log_offset,
        )
        try:
            self._log_offset = self._stub.AppendLog(request).size_bytes
        except (UnavailableError, AuthenticationError, ValueError):  # the last once the channel is closed
            self._rest(0.2)
        except ElastrainError as error:
            log.warning("The log of worker %s was refused: %s", self._assignment.worker_id, error)
            self._rest(1.0)
            return False
        return True

    def _send_outputs(self, request: int) -> None:
        answer = pb.OutputsSoFar(request=request)
        with self._sending_outputs, contextlib.suppress(_Detached, ElastrainError, ValueError):
            try:
                with tempfile.TemporaryDirectory(prefix="copies-", dir=self._folder) as copies:
                    answer.files_digest = store_results(
                        self._folders, self._account, self._blobs, Path(copies)
                    )
            except (OSError, ElastrainError) as error:
                log.warning("The files of worker %s could not be sent: %s", self._assignment.worker_id, error)
            report = pb.ReportWorkerRequest(worker_id=self._assignment.worker_id, outputs=answer)
            self._persistently(lambda: self._stub.ReportWorker(report))

    @property
    def _blobs(self) -> Blobs:
        return Blobs(self._node.connection, f"jobs/{self._assignment.job_id}")

    def _store_files(self, end: pb.WorkerExit) -> None:
        def store() -> None:
            with self._sending_outputs:
                replaces_nothing = not (self._assignment.carried_digest or self._assignment.outputs_request)
                if not (replaces_nothing and has_no_results(self._folders, self._account)):
                    end.files_digest = store_results(self._folders, self._account, self._blobs)

        try:
            self._persistently(store)
        except (OSError, ValueError, ElastrainError) as error:
            if self._node.detaching.is_set():
                raise _Detached from None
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
