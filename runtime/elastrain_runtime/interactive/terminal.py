"""Holds a person's command inside a job: `python -I -S terminal.py [COMMAND...]`.

With a command it is a shell job's own process, and outlives connections, the daemon and the job manager. The
command starts when the first caller joins. Without one, it serves the one caller on its standard input, who
names the command, and the command ends when that caller leaves. With `--await=NAME`, that caller
comes to a socket of this name instead.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from elastrain_runtime.interactive import frames, surroundings
from elastrain_runtime.interactive.backlog import Backlog
from elastrain_runtime.interactive.program import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK_BYTES = 256 * 1024
_MAX_UNWRITTEN_BYTES = 4 * 1024**2
_SILENCE_SECONDS = 30.0
_HANG_UP_SECONDS = 2.0
_NOTE_SECONDS = 0.2
_PR_SET_CHILD_SUBREAPER = 36
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "fish", "tcsh")  # at a prompt they ignore SIGTERM
_TAKEN_OVER = "The shell has been joined from elsewhere, or started again."


class Caller:
    """A connection from the daemon."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self.is_gone = False
        self.knows_the_end = False
        self._arrived = bytearray()
        self._ahead: list[tuple[int, Any]] = []

    def await_start(self) -> dict[str, Any] | None:
        self.socket.settimeout(5)
        while not (self._ahead or self.is_gone):
            self._ahead = self.receive()
        self.socket.setblocking(False)
        return self._ahead.pop(0)[1] if self._ahead else None

    def receive(self) -> list[tuple[int, Any]]:
        found, self._ahead = self._ahead, []
        try:
            data = self.socket.recv(_CHUNK_BYTES)
            self.is_gone |= not data
            self._arrived += data
            found += frames.take_frames(self._arrived)
        except BlockingIOError:
            pass
        except (OSError, ValueError):
            self.is_gone = True
        return found

    def send(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent[:_CHUNK_BYTES])]
        except BlockingIOError:
            pass
        except OSError:  # what it said before it left is still to be read
            self.unsent.clear()

    def refuse(self, reason: str) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.settimeout(1)
            self.socket.sendall(self.unsent + frames.news(refusal=reason))


class Holder:
    def __init__(self, argv: list[str], server: socket.socket | None) -> None:
        """Without a server, nobody can join again, so no output is kept."""
        self._argv, self._server = argv, server
        self._program: Program | None = None
        self._backlog = Backlog()
        self._caller: Caller | None = None
        self._caller_id: str | None = None
        self._input_bytes = self._told_input_bytes = 0
        self._heard_at, self._noted_at = time.monotonic(), 0.0
        self._is_stopping = self._was_told_the_end = False
        self._signals, to_signals = os.pipe()
        os.set_blocking(to_signals, False)
        signal.set_wakeup_fd(to_signals, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, *_: object) -> None:
        self._is_stopping = True

    def admit(self, caller: Caller) -> None:
        if (start := caller.await_start()) is None:
            return caller.socket.close()
        is_the_same = bool(self._caller_id) and start.get("caller_id") == self._caller_id
        if "received_bytes" in start and not is_the_same:
            return caller.refuse(_TAKEN_OVER)
        if self._caller:
            self._caller.refuse(_TAKEN_OVER)
        if self._program is None:
            self._program = Program(self._argv or start["argv"], start.get("terminal"))
        elif "terminal" in start:
            self._program.resize(start["terminal"])
        if not is_the_same:
            self._caller_id, self._input_bytes, self._told_input_bytes = start.get("caller_id"), 0, 0
        backlog, has_terminal = self._backlog, self._program.has_terminal
        backlog.acknowledge(int(start.get("received_bytes", 0)))
        wanted = start.get("received_bytes", backlog.start_of_screen if has_terminal else backlog.received)
        offset, chunks = backlog.since(int(wanted))
        opened = {"output_offset_bytes": offset, "input_offset_bytes": self._input_bytes}
        caller.unsent += frames.news(opened={**opened, "has_terminal": has_terminal})
        caller.unsent += b"".join(frames.frame(*chunk) for chunk in chunks)
        self._caller, self._heard_at = caller, time.monotonic()
        if not is_the_same:
            self._note_activity()

    def run(self) -> int:
        while True:
            if self._program:
                self._exchange(self._program)
            if self._is_done():
                break
            self._wait()
        if self._server:
            self._log_unread()
        elif self._program and self._program.code is None:
            _end_descendants()
        if self._is_stopping or not self._program:
            return 128 + signal.SIGTERM
        return self._program.code or 0

    def _exchange(self, program: Program) -> None:
        program.reap()
        if self._caller and self._takes_input:
            self._take_input(self._caller, program)
        program.write()
        # A program on pipes waits for its reader, as it would anywhere.
        if self._backlog.is_full and (program.has_terminal or program.code is not None or self._is_stopping):
            if self._caller and program.has_terminal and self._has_waited_enough:
                self._caller.is_gone = True
            if not self._caller and (program.has_terminal or self._is_stopping or self._has_waited_enough):
                self._log_unread()
        if self._backlog.received == self._backlog.end and self._caller and not program.is_over:
            self._heard_at = time.monotonic()  # it owes no answer
        for kind, data in program.read() if self._takes_output else []:
            self._note_activity()
            if self._server:
                self._backlog.add(kind, data)
            if self._caller:
                self._caller.unsent += frames.frame(kind, data)
        if self._caller:
            self._answer(self._caller, program)
        is_a_prompt = program.code is None and program.has_terminal and program.name in _SHELLS
        if self._is_stopping and is_a_prompt and not surroundings.descendants_of(program.pid):
            os.kill(program.pid, signal.SIGHUP)  # only now, since what it started may have been saving

    def _take_input(self, caller: Caller, program: Program) -> None:
        for kind, content in caller.receive():
            self._heard_at = time.monotonic()
            if kind == frames.DATA:
                program.unwritten += content
                self._input_bytes += len(content)
                self._note_activity()
            elif "received_bytes" in content:
                self._backlog.acknowledge(int(content["received_bytes"]))
            elif "resize" in content:
                program.resize(content["resize"])
            elif "end_of_input" in content:
                program.end_input()

    def _answer(self, caller: Caller, program: Program) -> None:
        taken = self._input_bytes - len(program.unwritten)
        if taken >= self._told_input_bytes + _CHUNK_BYTES // 4 and not caller.knows_the_end:
            caller.unsent += frames.news(taken_bytes=taken)
            self._told_input_bytes = taken
        if program.is_over and not (caller.knows_the_end or self._is_stopping):
            caller.unsent += frames.news(exit_code=program.code)
            caller.knows_the_end = True
        caller.send()
        if caller.is_gone:
            caller.socket.close()
            self._caller, self._heard_at = None, time.monotonic()
            self._was_told_the_end = caller.knows_the_end

    def _is_done(self) -> bool:
        program, caller = self._program, self._caller
        if program is None or not (caller or self._server):
            return self._is_stopping or not self._server
        if not program.is_over:
            return False
        if self._is_stopping or not self._server:
            return not (caller and caller.unsent)
        if not caller and self._was_told_the_end and self._backlog.received == self._backlog.end:
            return True
        # A caller that is there may be slow to read, as behind `| less`.
        return self._has_waited_enough and (not caller or program.has_terminal)

    @property
    def _has_waited_enough(self) -> bool:
        """A caller whose connection has dropped may be about to come back for the rest."""
        return time.monotonic() - self._heard_at > _SILENCE_SECONDS

    @property
    def _takes_input(self) -> bool:
        return not self._program or len(self._program.unwritten) < _MAX_UNWRITTEN_BYTES

    @property
    def _takes_output(self) -> bool:
        if not self._server:
            return bool(self._caller and len(self._caller.unsent) < _CHUNK_BYTES)
        return not self._backlog.is_full

    def _wait(self) -> None:
        readers, writers, seconds = [self._signals], [], 0.1 if self._is_stopping else 1.0
        readers += [self._server.fileno()] if self._server else []
        if caller := self._caller:
            readers += [caller.socket.fileno()] if self._takes_input else []
            writers += [caller.socket.fileno()] if caller.unsent else []
        if program := self._program:
            writers += [program.input] if program.unwritten and program.input is not None else []
            if self._takes_output and program.outputs:
                readers += program.outputs
                seconds = seconds if program.code is None else 0.0
        ready = select.select(readers, writers, [], seconds)[0]
        if self._signals in ready:
            os.read(self._signals, 1024)
        if self._server and self._server.fileno() in ready:
            self.admit(Caller(self._server.accept()[0]))

    def _log_unread(self) -> None:
        """The job's log gets only what nobody has seen, since a terminal also shows what is typed."""
        sys.stdout.buffer.write(self._backlog.take_unread())
        sys.stdout.buffer.flush()

    def _note_activity(self) -> None:
        if time.monotonic() - self._noted_at > _NOTE_SECONDS:
            self._noted_at = time.monotonic()
            surroundings.note_activity()


def _end_descendants() -> None:
    deadline, warned = time.monotonic() + _HANG_UP_SECONDS, set()
    while left := surroundings.descendants_of(os.getpid()):
        is_late = time.monotonic() > deadline
        for pid in (pid for pid in left if is_late or pid not in warned):
            warned.add(pid)
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGHUP)
        time.sleep(0.02)


def _listen(name: str) -> socket.socket:
    folder = os.open(surroundings.worker_folder(), os.O_PATH)
    server = socket.socket(socket.AF_UNIX)
    server.bind(f"/proc/self/fd/{folder}/{name}")  # the real path may be too long for one
    server.listen()
    return server


def _caller_at(name: str) -> socket.socket:
    with _listen(name) as server:
        server.settimeout(_SILENCE_SECONDS)
        try:
            return server.accept()[0]
        finally:
            os.unlink(os.path.join(surroundings.worker_folder(), name))


def main(argv: list[str]) -> int:
    surroundings.make_at_home()
    if argv and not argv[0].startswith(frames.AWAIT_FLAG):
        return Holder(argv, _listen(frames.SHELL_SOCKET)).run()
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that no descendant is lost from sight
    holder = Holder([], None)
    holder.admit(
        Caller(_caller_at(argv[0][len(frames.AWAIT_FLAG) :]) if argv else socket.socket(fileno=os.dup(0)))
    )
    return holder.run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
