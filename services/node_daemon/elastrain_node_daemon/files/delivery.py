"""Gets a worker's log, files and reports to the job manager, through outages and full disks."""

import logging
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path

from elastrain.base.errors import AuthenticationError, ElastrainError, UnavailableError
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import node_service_pb2 as pb
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain_node_daemon.files.log_reader import LogReader
from elastrain_node_daemon.files.results import Results

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_OUTAGE_DELAY_SECONDS = 1.0
_LONGEST_REFUSAL_DELAY_SECONDS = 15.0
_LOOK_SECONDS = 0.5


def is_refused_by_its_disk(error: Exception) -> bool:
    return isinstance(error, UnavailableError) and str(error).startswith("The job manager cannot store")


class Backoff:
    """A call that finds nobody costs little. One that is refused may have sent a large file first."""

    def __init__(self) -> None:
        self._seconds = _FIRST_DELAY_SECONDS

    def delay_after(self, error: Exception) -> float:
        is_outage = isinstance(error, UnavailableError | AuthenticationError)
        is_cheap = is_outage and not is_refused_by_its_disk(error)
        longest = _LONGEST_OUTAGE_DELAY_SECONDS if is_cheap else _LONGEST_REFUSAL_DELAY_SECONDS
        self._seconds = min(self._seconds * 2, longest)
        return self._seconds * random.uniform(0.5, 1.0)


class LogSender:
    def __init__(self, path: Path, assignment: pb.Assignment, connection: Connection) -> None:
        secrets = assignment.spec.secrets.values()
        self._reader = LogReader(path, secrets, assignment.log_backlog_bytes)
        self._can_mask = all(secrets)  # an ended job's secrets have been erased
        self._worker_id = assignment.worker_id
        self._stub = NodeServiceStub(connection.channel)
        self._offset = 0
        self._backoff, self._next_try = Backoff(), 0.0

    def send_some(self) -> bool:
        """While the worker runs. True if there may be more to send right away."""
        if time.monotonic() < self._next_try:
            return False
        try:
            has_sent = self._send_chunk(is_complete=False)
        except (ElastrainError, ValueError) as error:  # gRPC raises ValueError once the channel is closed
            self._next_try = time.monotonic() + self._backoff.delay_after(error)
            return False
        self._backoff = Backoff()
        return has_sent

    def send_the_rest(self) -> None:
        while self._send_chunk(is_complete=True):
            pass

    def _send_chunk(self, *, is_complete: bool) -> bool:
        try:
            start, data = self._reader.read(self._offset, is_complete=is_complete)
        except OSError as error:
            log.warning("The log of worker %s cannot be read: %s", self._worker_id, error)
            self._next_try = time.monotonic() + _LONGEST_REFUSAL_DELAY_SECONDS
            return False
        if not (data and self._can_mask):
            return False
        request = pb.AppendLogRequest(
            worker_id=self._worker_id, offset_bytes=start, data=data, after_gap=start > self._offset
        )
        self._offset = self._stub.AppendLog(request).size_bytes
        return True


class ProgressSender:
    """Stores a running worker's files: when someone asks for them, and when the job has saved some."""

    def __init__(self, results: Results, pids: Callable[[], list[int]], connection: Connection) -> None:
        self._results, self._pids = results, pids
        self._stub = NodeServiceStub(connection.channel)
        self._thread: threading.Thread | None = None
        self._started_at = time.monotonic()
        self._next_save, self._next_answer = self._started_at + _LOOK_SECONDS, 0.0
        self._answered, self._has_stored, self._backoff = 0, False, Backoff()

    def look(self, assignment: pb.Assignment) -> None:
        """Returns at once. Call it often."""
        now = time.monotonic()
        if self._thread and self._thread.is_alive():
            return
        is_asked = assignment.outputs_request > self._answered and now >= self._next_answer
        if not is_asked:
            if not assignment.stores_progress or now < self._next_save:
                return
            if not (assignment.spec.resumable or self._results.has_checkpoint()):
                self._next_save = now + _LOOK_SECONDS
                return
        self._thread = threading.Thread(target=self._store, args=[assignment, is_asked], daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _store(self, assignment: pb.Assignment, is_asked: bool) -> None:
        began, request = time.monotonic(), assignment.outputs_request if is_asked else self._answered
        try:
            if digest := self._results.store_so_far(self._pids(), only_if_saved=not is_asked):
                outputs = pb.OutputsSoFar(request=request, files_digest=digest)
                self._stub.ReportWorker(
                    pb.ReportWorkerRequest(worker_id=assignment.worker_id, outputs=outputs)
                )
                self._has_stored |= self._results.count_as_stored()
        except (OSError, ValueError, ElastrainError) as error:
            log.warning("The files of worker %s could not be stored: %s", assignment.worker_id, error)
            self._next_save = self._next_answer = time.monotonic() + self._backoff.delay_after(error)
            return
        self._answered, self._backoff, now = request, Backoff(), time.monotonic()
        # So a lost node costs a young job at most a tenth of its work, and storing takes a third of the time.
        interval = min((now - self._started_at) / 10, assignment.spec.checkpoint_interval.seconds)
        is_first = not (self._has_stored or assignment.spec.resumable)
        self._next_save = now + max(0.0 if is_first else interval, 2 * (now - began), _LOOK_SECONDS)
