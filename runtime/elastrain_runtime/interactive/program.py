"""A person's command, on a terminal or on pipes. Nothing here blocks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import termios

from elastrain_runtime.interactive.frames import DATA, ERROR_DATA

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_CHUNK_BYTES = 256 * 1024
_LEFT_IN_A_PIPE_BYTES = 1024**2
_END_OF_FILE = b"\x04"


class Program:
    def __init__(self, argv: list[str], terminal: dict[str, Any] | None) -> None:
        self.has_terminal = terminal is not None
        self.name = os.path.basename(argv[0])
        self.code: int | None = None
        self.unwritten = bytearray()
        self._has_all_input = False
        self._read_since_its_end = 0
        self.input: int | None
        if terminal is None:
            (reads, self.input), (output, writes), (errors, complains) = os.pipe(), os.pipe(), os.pipe()
            self.outputs, its_own = {output: DATA, errors: ERROR_DATA}, [reads, writes, complains]
        else:
            self.input, its_end = os.openpty()
            self.outputs, its_own = {self.input: DATA}, [its_end] * 3
            self.resize(terminal)
        self.pid = os.fork()
        if self.pid == 0:
            _become(argv, its_own, terminal)
        for descriptor in set(its_own):
            os.close(descriptor)
        for descriptor in (self.input, *self.outputs):
            os.set_blocking(descriptor, False)

    def resize(self, terminal: dict[str, Any]) -> None:
        """A program that fills the screen draws it again, even if the size is the same."""
        if self.has_terminal and self.input is not None:
            rows, columns = (min(terminal.get(name, 0), 2**16 - 1) for name in ("rows", "columns"))
            fcntl.ioctl(self.input, termios.TIOCSWINSZ, struct.pack("4H", rows or 24, columns or 80, 0, 0))
            with contextlib.suppress(OSError):
                if (foreground := os.tcgetpgrp(self.input)) > 0:
                    os.killpg(foreground, signal.SIGWINCH)

    def end_input(self) -> None:
        if self.has_terminal:
            self.unwritten += _END_OF_FILE
        else:
            self._has_all_input = True

    def write(self) -> None:
        try:
            while self.unwritten and self.input is not None:
                del self.unwritten[: os.write(self.input, self.unwritten[:_CHUNK_BYTES])]
        except BlockingIOError:
            return
        except OSError:  # it reads no more, as `head` may not
            pass
        self.unwritten.clear()
        if self._has_all_input and self.input is not None:
            os.close(self.input)
            self.input = None

    def read(self) -> list[tuple[int, bytes]]:
        """Once it has ended, what it left behind in the background is not waited for."""
        found = []
        for descriptor, kind in list(self.outputs.items()):
            try:
                data = os.read(descriptor, _CHUNK_BYTES)
            except BlockingIOError:
                if self.code is None:
                    continue
                data = b""
            except OSError:  # nothing has the terminal open
                data = b""
            self._read_since_its_end += len(data) if self.code is not None else 0
            found += [(kind, data)] if data else []
            if not data or self._read_since_its_end > 4 * _LEFT_IN_A_PIPE_BYTES:
                del self.outputs[descriptor]
        return found

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self.pid:
                    code = os.waitstatus_to_exitcode(reaped[1])
                    self.code = code if code >= 0 else 128 - code

    @property
    def is_over(self) -> bool:
        return self.code is not None and not self.outputs


def _become(argv: list[str], streams: list[int], terminal: dict[str, Any] | None) -> NoReturn:
    code = 126
    try:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if terminal is not None:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.environ["TERM"] = terminal.get("type", "").replace("\0", "") or "xterm"
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if argv == ["bash"]:  # the default, which a small image may lack
            with contextlib.suppress(FileNotFoundError):
                os.execvp("bash", argv)
            argv = ["sh"]
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(2, f"elastrain: cannot run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        code += isinstance(error, FileNotFoundError)
    finally:
        os._exit(code)
