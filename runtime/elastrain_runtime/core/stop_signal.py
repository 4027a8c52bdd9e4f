"""SIGTERM inside `fit` is a request to stop at the end of a step."""

import contextlib
import os
import signal
import sys
import threading
from typing import Any, NoReturn, Self


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        self._pid = os.getpid()
        self._is_on_main_thread = threading.current_thread() is threading.main_thread()
        self._scripts: Any = None

    def __enter__(self) -> Self:
        self.stay_in_charge()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stay_in_charge()
        if self._scripts is not None:
            signal.signal(signal.SIGTERM, self._scripts)

    def stay_in_charge(self) -> None:
        """A callback may have set a handler of its own meanwhile."""
        if self._is_on_main_thread and signal.getsignal(signal.SIGTERM) != self._note:
            self._scripts = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL

    @property
    def script_has_a_handler(self) -> bool:
        return callable(self._scripts)

    def hand_to_the_script(self) -> None:
        self.received = False
        self._scripts(signal.SIGTERM, sys._getframe())

    def _note(self, number: int, frame: object) -> None:
        self.received = True
        if os.getpid() != self._pid:  # a forked child inherited the handler
            exit_as_stopped()
        # In `python train.py | tee log`, tee has been signalled too, and a write must not end the step.
        sys.stdout, sys.stderr = _Forgiving(sys.stdout), _Forgiving(sys.stderr)


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(BrokenPipeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stream.flush()


def exit_as_stopped(code: int = 128 + signal.SIGTERM) -> NoReturn:
    """At once: the script's `finally` blocks would take an interrupted fit for a finished one."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError, RuntimeError):
            continue
    os._exit(code)
