"""SIGTERM inside `fit` is a request to stop at the end of a step."""

import contextlib
import os
import signal
import stat
import sys
import threading
from typing import Any, NoReturn, Self


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        self._pid = os.getpid()
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)

    def _note(self, number: int, frame: object) -> None:
        self.received = True
        if os.getpid() != self._pid:  # a forked child inherited the handler
            exit_as_stopped()
        # In `python train.py | tee log`, tee has been signalled too, and a write must not end the step.
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def exit_as_stopped() -> NoReturn:
    """At once: the script's `finally` blocks would take an interrupted fit for a finished one."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError, RuntimeError):
            continue
    os._exit(128 + signal.SIGTERM)
