"""Following a job from a terminal, until it ends or something else calls for a way out."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from elastrain import ElastrainError, Job
from elastrain.cli.output import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_BE_PLACED = 5


@dataclass(frozen=True)
class Interruption:
    """A signal came, or the log's reader has left."""

    number: int

    @property
    def exit_code(self) -> int:
        return 128 + self.number


@contextlib.contextmanager
def on_signals(action: Callable[[int], object]) -> Iterator[None]:
    """One that is ignored stays so, as under nohup."""
    before = {each: signal.getsignal(each) for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    for each in before:
        signal.signal(each, lambda number, frame: action(number))
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


class Follower:
    """The log and the state are each read by a thread, so that the main one is free to take signals."""

    def __init__(self, job: Job, log_descriptor: int, *, is_alone: bool) -> None:
        """A job that `is_alone` on its cluster has nothing to wait for."""
        self._job, self._descriptor, self._is_alone = job, log_descriptor, is_alone
        self._endings: queue.SimpleQueue[Interruption | Exception | None] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._reporting, args=[self._print_log], daemon=True)

    def interrupt(self, number: int) -> None:
        """Safe in a signal handler."""
        self._endings.put(Interruption(number))

    def follow(self) -> Interruption | Exception | None:
        """None once the job has ended and its whole log is printed."""
        self._printer.start()
        threading.Thread(target=self._reporting, args=[self._watch], daemon=True).start()
        while True:
            # A signal that another thread receives does not end a wait of this one.
            with contextlib.suppress(queue.Empty):
                return self._endings.get(timeout=0.2)

    def print_last_words(self) -> None:
        self._printer.join(2)

    def _reporting(self, task: Callable[[], None]) -> None:
        try:
            task()
        except BrokenPipeError:
            self.interrupt(signal.SIGPIPE)
        except Exception as error:
            self._endings.put(error)

    def _print_log(self) -> None:
        try:
            for chunk in self._job.logs(follow=True):
                while chunk:  # past Python's buffer, whose lock this thread must not hold at the exit
                    chunk = chunk[os.write(self._descriptor, chunk) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            say(f"Cannot write the log: {error.strerror}. The job goes on.")
            self._job.wait()
        self._endings.put(None)

    def _watch(self) -> None:
        """Says why the job waits. Raises if it would wait for ever."""
        told, begun = "", time.monotonic()
        status = self._job.status()
        while True:
            with contextlib.suppress(TimeoutError):
                self._job.wait(timeout=1 if status.state == "queued" else 10)
                return
            status = self._job.status()
            is_unplaced = status.state == "queued" and not (status.started_at or status.standby_workers)
            if self._is_alone and is_unplaced and time.monotonic() - begun > _SECONDS_TO_BE_PLACED:
                raise ElastrainError(f"The job cannot run on this machine. {status.reason}")
            if status.state in ("queued", "paused") and status.reason != told:
                say(f"Job {status.id} is {status.state}. {(told := status.reason)}")


def exit_by(number: int) -> None:
    sys.exit(Interruption(number).exit_code)
