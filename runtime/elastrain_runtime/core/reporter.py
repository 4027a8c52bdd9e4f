"""Tells the job manager how training goes, from a thread of its own, so that no step waits for it."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Any

from elastrain_runtime.core.errors import cause_of, say
from elastrain_runtime.core.node import Node, Replaced, Unreachable
from elastrain_runtime.core.stop_signal import exit_as_stopped

Report = dict[str, Any]
Group = dict[str, Any]
"""Both as in worker_service.proto."""

_INTERVAL_SECONDS = 0.5


class Reporter:
    def __init__(
        self, node: Node, describe: Callable[[], Report | None], on_reply: Callable[[Report, Group], None]
    ) -> None:
        self._node, self._describe, self._on_reply = node, describe, on_reply
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._closing = False
        self._pid = os.getpid()
        self._last: Report | None = None
        self._last_failure = ""
        self.is_training = False
        """While it is, a report goes out even if it says nothing new, since its answer may."""
        self._thread = threading.Thread(target=self._run, name="reporter", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def nudge(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def flush(self, seconds: float | None) -> None:
        self.nudge()
        with self._changed:
            asked = self._asked
            self._changed.wait_for(lambda: self._answered >= asked, seconds)

    def close(self) -> None:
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
            try:
                self._report(is_wanted=asked > self._answered or self.is_training)
            except Unreachable:
                threading.Event().wait(_INTERVAL_SECONDS)
                continue
            except Replaced:  # another chief may be writing the same files by now
                say("this worker no longer belongs to its job, so it stops.")
                exit_as_stopped()
            except Exception as error:  # without reports, a pause would go unseen
                if cause_of(error) != self._last_failure:
                    say(f"a report of progress failed. {cause_of(error)}")
                self._last_failure = cause_of(error)
            with self._changed:
                self._answered = asked
                self._changed.notify_all()
            if closing:
                return

    def _report(self, is_wanted: bool) -> None:
        if (report := self._describe()) and (is_wanted or repr(report) != repr(self._last)):
            self._on_reply(report, self._node.call("ReportProgress", **report))
            self._last = report
