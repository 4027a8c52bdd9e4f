"""Tells the job manager how training goes, from a thread of its own, so that no step waits for it."""

import atexit
import os
import threading
from collections.abc import Callable

from elastrain.errors import ElastrainError, UnavailableError
from elastrain.rpc.connection import Connection
from elastrain.v1.worker_service_pb2 import Group, ReportProgressRequest
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub

_INTERVAL_SECONDS = 0.5


class Reporter:
    def __init__(
        self,
        connection: Connection,
        describe: Callable[[], ReportProgressRequest],
        on_reply: Callable[[ReportProgressRequest, Group], None],
    ) -> None:
        self._stub = WorkerServiceStub(connection.channel)
        self._describe, self._on_reply = describe, on_reply
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._closing = False
        self._pid = os.getpid()
        self.is_training = False
        """While it is, reports also go out on a timer."""
        self._thread = threading.Thread(target=self._run, name="reporter", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def nudge(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def flush(self, seconds: float | None) -> None:
        self.nudge()
        with self._changed:
            asked = self._asked
            self._changed.wait_for(lambda: self._answered >= asked, seconds)

    def _close(self) -> None:
        """The last report holds the job's digest, so the process waits for a job manager that is down."""
        if os.getpid() == self._pid:
            self._closing = True
            self.nudge()
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._answered, _INTERVAL_SECONDS)
                asked, closing = self._asked, self._closing
            if asked == self._answered and not self.is_training:
                continue
            try:
                report = self._describe()
                self._on_reply(report, self._stub.ReportProgress(report))
            except UnavailableError:
                threading.Event().wait(_INTERVAL_SECONDS)
                continue
            except ElastrainError:
                pass  # this chief has been replaced, and its node is about to end it
            with self._changed:
                self._answered = asked
                self._changed.notify_all()
            if closing:
                return
