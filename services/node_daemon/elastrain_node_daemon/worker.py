"""One worker's life on this node, from fetching its files to reporting its end. Each has a thread."""

import contextlib
import errno
import logging
import shutil
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from elastrain.base import job_spec, tracing
from elastrain.base.blobs.transfer import Blobs
from elastrain.base.errors import (
    AuthenticationError,
    ElastrainError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from elastrain.base.rpc.connection import Connection
from elastrain.base.units import count_of
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_kit.carried import shared_folders
from elastrain_kit.job_folders import METRICS_FILE, JobFolders
from elastrain_node_daemon import relay
from elastrain_node_daemon.devices.watchdog import Watched
from elastrain_node_daemon.fence import Contact, renew_lease
from elastrain_node_daemon.files.carried_files import Carried, DamageError, unpack_carried, unpack_upload
from elastrain_node_daemon.files.copies import JobsFile
from elastrain_node_daemon.files.delivery import Backoff, LogSender, ProgressSender, is_refused_by_its_disk
from elastrain_node_daemon.files.input_cache import InputCache
from elastrain_node_daemon.files.inputs import place_inputs
from elastrain_node_daemon.files.log_reader import forms_of, masked
from elastrain_node_daemon.files.metrics_file import MetricsSender
from elastrain_node_daemon.files.results import Results
from elastrain_node_daemon.freezing import Freezing
from elastrain_node_daemon.launch import interactive, seed_check
from elastrain_node_daemon.launch.images import ImageError
from elastrain_node_daemon.launch.launchers import Launchers
from elastrain_node_daemon.launch.ports import free_ports
from elastrain_node_daemon.sandbox.process_tree import ProcessTree
from elastrain_node_daemon.sandbox.removal import remove_folder
from elastrain_runtime.core.collectives.choice import NcclOffer

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.05
_INTERACTIVE_POLL_SECONDS = 2.0  # a node can have many shells, and their output does not go by the log
_FULL_DISK_SECONDS = 5.0
_NEARLY_FULL_BYTES = 8 * 1024**2
_WIPED = "The folder above $ELASTRAIN_OUTPUT_DIR was deleted as it ran, with its files and its outputs."


@dataclass(frozen=True)
class NodeContext:
    connection: Connection
    host: str
    nccl: NcclOffer
    detaching: threading.Event
    """Set when the daemon exits and leaves its workers running."""
    launchers: Launchers
    has_lost_any: Callable[[Collection[str]], bool]
    """Of these devices."""
    contact: Contact
    input_cache: InputCache


@dataclass(frozen=True)
class Inside:
    """What a way into a worker needs to know of it."""

    assignment: pb.Assignment
    tree: ProcessTree
    account: int | None


class _Detached(Exception):
    pass


class Worker:
    def __init__(self, folder: Path, assignment: pb.Assignment | None, node: NodeContext) -> None:
        """Without an assignment it is a stale worker, left by an earlier daemon, and is only ended."""
        self._folder = folder
        self._tree = ProcessTree(folder)
        self._freezing = Freezing(folder, self._tree)
        self._node = node
        self._stub = NodeServiceStub(node.connection.channel)
        self._assignment = assignment or pb.Assignment()
        self._changed = threading.Event()
        self._must_stop = False
        self._log = LogSender(self._tree.log, self._assignment, node.connection)
        secrets = self._assignment.spec.secrets.values()
        self._metrics = MetricsSender(self._assignment.worker_id, secrets, node.connection)
        self.is_stale = assignment is None
        self.has_reported = threading.Event()
        """Set once the job manager needs nothing more of it in order to free its devices."""
        self.thread = threading.Thread(target=self._run, name=f"worker-{folder.name}", daemon=True)

    def update(self, assignment: pb.Assignment | None) -> None:
        self._assignment = assignment or self._assignment
        self.is_stale |= assignment is None
        self._signal()  # from here too, since the thread may be waiting for the job manager
        self._changed.set()

    def stop(self) -> None:
        self._must_stop = True
        self.update(None if self.is_stale else self._assignment)

    def renew_lease(self) -> None:
        if not self._is_unwanted:
            renew_lease(self._folder, self._assignment.fence, self._node.contact.until)

    @property
    def is_in_the_way(self) -> bool:
        """Its devices may have been given to another, and it has not died yet."""
        return self._is_unwanted and self._tree.is_alive()

    @property
    def watched(self) -> Watched:
        assignment = self._assignment
        device_ids = [device.id for device in assignment.devices if not assignment.freeze_request]
        return Watched(assignment.worker_id, device_ids, assignment.grant_bytes, self._tree)

    @property
    def inside(self) -> Inside | None:
        """None unless it has started and is wanted."""
        with contextlib.suppress(OSError):  # its folder is being removed
            if self._tree.was_started and not self._is_unwanted:
                return Inside(self._assignment, self._tree, self._account)
        return None

    @property
    def _folders(self) -> JobFolders:
        return JobFolders(self._tree.job_root)

    @property
    def _account(self) -> int | None:
        path = self._folder / "account"
        return int(path.read_text()) if path.exists() else None

    @property
    def _metrics_file(self) -> JobsFile | None:
        """Only the chief's counts, since the ranks of a job would each report every step."""
        return JobsFile(self._folders, METRICS_FILE, self._account) if self._assignment.rank == 0 else None

    @property
    def _is_unwanted(self) -> bool:
        return self.is_stale or self._assignment.abandoned

    @property
    def _stopping(self) -> bool:
        return self._is_unwanted or self._must_stop or self._assignment.stop

    @property
    def _runs_the_program(self) -> bool:
        assignment = self._assignment
        return assignment.rank == 0 or not (job_spec.is_live(assignment.spec) or assignment.data_worker)

    def _signal(self) -> None:
        if self._is_unwanted:  # its job may be running elsewhere by now
            self._tree.kill()
        elif self._stopping:
            self._tree.stop()

    def _run(self) -> None:
        with contextlib.suppress(_Detached):
            self._deliver(self._live())
            if self.is_stale and self._has_unstored_results():
                log.warning("A worker that no job knows of has left files, in %s.", self._set_aside())
            remove_folder(self._folder)
            self.has_reported.set()

    def _live(self) -> pb.WorkerExit:
        try:
            unstarted = self._start()
            end = unstarted or self._serve()
            end.over_memory &= bool(self._assignment.spec.memory_bytes)  # or the whole machine ran out
            if not unstarted and self._folders.was_wiped:
                end.lost, end.node_error = False, _WIPED
            elif self._freezing.cause_of_loss:
                end.lost, end.cause_of_loss = True, self._freezing.cause_of_loss
            elif end.code and not end.stopped and self._found_disk_full():
                end.lost, end.cause_of_loss = True, "The node's disk was full."
            elif end.code and not end.stopped and self._node.has_lost_any(self.watched.device_ids):
                end.lost, end.cause_of_loss = True, "The node's driver no longer reaches its device."
            elif self._assignment.rank == 0 and self._tree.was_started and end == pb.WorkerExit():
                end.node_error = seed_check.verdict(self._assignment.spec, self._folders)
        except _Detached:
            raise
        except Exception as error:  # without a report, the job would hold its devices for ever
            if self._node.detaching.is_set():
                raise _Detached from None
            log.exception("Worker %s could not be looked after", self._assignment.worker_id)
            while self._tree.is_alive():
                self._tree.stop()
                self._rest(_POLL_SECONDS)
            end = pb.WorkerExit(node_error=f"Its node failed to look after it: {error!r}.")
        secrets = forms_of(self._assignment.spec.secrets.values())
        end.node_error = masked(end.node_error.encode(errors="replace"), secrets).decode(errors="replace")
        return end

    def _found_disk_full(self) -> bool:
        """Through no fault of its own. A job that fills the disk would only do so again."""
        disk = shutil.disk_usage(self._folder)
        if disk.free > _NEARLY_FULL_BYTES:
            return False
        written = sum(status.st_size for status in self._folders.changes().files.values())
        return written < disk.total / 100

    def _start(self) -> pb.WorkerExit | None:
        """None once the process exists."""
        if self._tree.was_started:
            return None
        assignment = self._assignment
        self._tree.release()  # what a daemon that died while it started it has left
        if assignment.has_started:
            self._tree.kill_orphans()
            return pb.WorkerExit(lost=True, cause_of_loss="Its folder on the node has been deleted.")
        try:
            with tracing.continued_span(
                "node", "start worker", assignment.traceparent, job=assignment.job_id
            ):
                if self._stopping:
                    return pb.WorkerExit(stopped=True)
                self._fetch_files()
                launcher = self._node.launchers.of(assignment.spec)
                ready = launcher.prepare(self._tree, assignment, lambda: self._stopping, self._report)
                self._await_peers()
                if self._stopping:
                    return pb.WorkerExit(stopped=True)
                if self._runs_the_program:  # should the node vanish now, the job must count as having run
                    self._report(pb.ReportWorkerRequest(launching=True, libraries=ready.libraries))
                if self._is_unwanted:
                    return pb.WorkerExit(stopped=True)
                self.renew_lease()
                ready.start(
                    self._assignment, interactive.around(assignment.spec, relay.command_of(assignment))
                )
        except DamageError as error:
            return pb.WorkerExit(damage=str(error))
        except OSError as error:
            self._tree.release()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the node's trouble: the job is queued again
                log.warning("Worker %s cannot start: %s.", assignment.worker_id, error.strerror)
                until = time.monotonic() + _FULL_DISK_SECONDS
                while time.monotonic() < until and not self._stopping:
                    self._rest(until - time.monotonic())
                return pb.WorkerExit(lost=True, cause_of_loss="The node's disk was full.")
            return pb.WorkerExit(node_error=f"The node could not start it: {error.strerror}.")
        except ElastrainError as error:
            if self._stopping:
                return pb.WorkerExit(stopped=True)
            if isinstance(error, ImageError):
                return pb.WorkerExit(node_error=str(error), lacks_image=True)
            return pb.WorkerExit(node_error=f"The node could not start it. {error}")
        return None

    def _fetch_files(self) -> None:
        assignment = self._assignment
        uploads = Blobs(self._node.connection, f"users/{assignment.user}")

        def fetch() -> Carried:
            remove_folder(self._folder)
            self._node.launchers.of(assignment.spec).make_folder(self._folder, assignment)
            folders = self._folders
            folders.output.mkdir()
            folders.checkpoint.mkdir()
            unpack_upload(uploads, assignment, folders)
            if assignment.spec.inputs:
                node, root = self._node, self._tree.inputs
                place_inputs(
                    assignment,
                    node.connection,
                    node.input_cache,
                    root,
                    folders,
                    self._account,
                    lambda: self._stopping,
                )
            return unpack_carried(self._blobs, assignment, folders)

        carried = self._persistently(fetch)
        if assignment.checkpoint_digests:
            self._results().remember_given(carried.shared)
        if carried.left_out:
            self._report(pb.ReportWorkerRequest(left_out=carried.left_out))

    def _await_peers(self) -> None:
        if job_spec.is_live(self._assignment.spec):
            return
        self._report(
            pb.ReportWorkerRequest(peer=pb.Peer(host=self._node.host, ports=free_ports(self._node.host, 2)))
        )
        while not (self._assignment.peers or self._stopping):
            self._rest(1.0)

    def _serve(self) -> pb.WorkerExit:
        node = self._node
        with relay.serving(self._tree.job_root, self._assignment, node.connection, node.nccl, self._account):
            return self._watch()

    def _watch(self) -> pb.WorkerExit:
        def wake_at_its_end() -> None:
            self._tree.wait()
            self._changed.set()

        threading.Thread(target=wake_at_its_end, daemon=True).start()
        progress = ProgressSender(self._results(), self._tree.process_ids, self._node.connection)
        reported = False
        while True:
            alive = self._tree.is_alive()
            self._signal()
            if not reported and self._tree.pid:
                self._report(pb.ReportWorkerRequest(pid=self._tree.pid))
                reported = True
            if not alive:
                progress.wait()
                return self._tree.outcome()
            if not self._stopping and (result := self._freezing.follow(self._assignment)):
                self._report(pb.ReportWorkerRequest(freeze=result))
            if not self._stopping:
                progress.look(self._assignment)
            if not self._is_unwanted and (file := self._metrics_file):
                self._metrics.send_some(file)
            if self._is_unwanted or not self._log.send_some():
                is_calm = self._assignment.spec.interactive and reported and not self._stopping
                self._rest(_INTERACTIVE_POLL_SECONDS if is_calm else _POLL_SECONDS)

    @property
    def _blobs(self) -> Blobs:
        return Blobs(self._node.connection, f"jobs/{self._assignment.job_id}")

    def _results(self) -> Results:
        shared = shared_folders(self._assignment.spec)
        return Results(self._folder, self._folders, self._account, self._blobs, shared)

    def _deliver(self, end: pb.WorkerExit) -> None:
        """Its log, its files and its exit. If the files have to wait, the exit goes ahead without them."""
        backoff, has_files = Backoff(), self._runs_the_program and self._tree.was_started
        while not self.is_stale:
            if self._node.detaching.is_set():
                raise _Detached
            if self._assignment.abandoned:
                self.has_reported.set()
            try:
                self._log.send_the_rest()
                if has_files and (file := self._metrics_file):
                    self._metrics.send_the_rest(file)
                if has_files and not end.files_digest:
                    has_files = self._store_files(end)
                self._stub.ReportWorker(
                    pb.ReportWorkerRequest(worker_id=self._assignment.worker_id, exit=end)
                )
                return
            except (ElastrainError, ValueError) as error:  # gRPC raises ValueError once the channel is closed
                if isinstance(error, NotFoundError) and has_files:  # a blob was deleted as it was replaced
                    end.files_digest = ""
                if is_refused_by_its_disk(error) and not self.has_reported.is_set():
                    log.warning("The files of worker %s wait here. %s", self._assignment.worker_id, error)
                    ahead = pb.ReportWorkerRequest(exit=end)
                    ahead.exit.unsent, ahead.exit.files_digest = str(error), ""
                    self._report(ahead)
                    self.has_reported.set()
                self._back_off(backoff.delay_after(error))

    def _store_files(self, end: pb.WorkerExit) -> bool:
        """False if they had to be set aside on this node, so that there is no other try."""
        results = self._results()
        try:
            if results.exist() or results.were_stored_before():
                end.files_digest, unlisted = results.store_all()
                if unlisted:
                    raise OSError(
                        f"{count_of(len(unlisted), 'file')} cannot be read, such as {unlisted[0][:200]}"
                    )
        except (UnavailableError, AuthenticationError, PermissionDeniedError):
            raise
        except Exception as error:  # without a report, the job would hold its devices for ever
            if self._node.detaching.is_set():
                raise _Detached from None
            end.node_error = (
                f"Its files could not be stored ({error}). They are on its node, in {self._set_aside()}."
            )
            return False
        with contextlib.suppress(OSError):
            (self._folder / "stored").touch()
        return True

    def _has_unstored_results(self) -> bool:
        if not (self._runs_the_program and self._tree.was_started) or (self._folder / "stored").exists():
            return False
        with contextlib.suppress(OSError, ValueError):
            return self._results().exist()
        return True

    def _set_aside(self) -> Path:
        job = f"job-{self._assignment.job_id}-" if self._assignment.job_id else ""
        return self._folder.rename(self._folder.parent.parent / f"unsent-{job}{self._folder.name}")

    def _report(self, request: pb.ReportWorkerRequest) -> pb.ReportWorkerResponse:
        request.worker_id, backoff = self._assignment.worker_id, Backoff()
        while not self._is_unwanted:  # after a refusal, the next assignments tell whether it is
            try:
                return self._stub.ReportWorker(request)
            except (ElastrainError, ValueError) as error:
                self._back_off(backoff.delay_after(error))
        return pb.ReportWorkerResponse()

    def _persistently(self, call: Callable[[], T]) -> T:
        backoff = Backoff()
        while True:
            try:
                return call()
            except (UnavailableError, AuthenticationError) as error:
                if self._stopping:
                    raise
                self._back_off(backoff.delay_after(error))

    def _back_off(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.is_stale:
            self._rest(left)

    def _rest(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()
        if self._node.detaching.is_set():
            raise _Detached
