"""The caller's own input and output, which may be a terminal."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import IO, Any

from elastrain.base.errors import InvalidInputError
from elastrain.sdk.tunnels.tunnel import CHUNK_BYTES
from elastrain.v1.tunnel_service_pb2 import Terminal

Input = IO[Any] | bytes | None
Output = IO[Any] | None


class Streams:
    def __init__(self, stdin: Input, stdout: Output, stderr: Output) -> None:
        """None stands for this process's."""
        given = (sys.stdin or b"") if stdin is None else stdin
        self._input: IO[Any] = io.BytesIO(given) if isinstance(given, bytes) else given
        self._descriptor = _descriptor_of(self._input)
        if self._descriptor is None and isinstance(self._input, io.TextIOBase):
            if stdin is not None:
                raise InvalidInputError("stdin: give bytes, or a file that is open for bytes.")
            self._input = io.BytesIO()  # as inside a notebook, which has no input to give
        self._outputs: tuple[IO[Any], IO[Any]] = stdout or sys.stdout, stderr or sys.stderr
        self.is_terminal = self._input.isatty() and self._outputs[0].isatty()
        self._is_raw = False

    def terminal(self) -> Terminal | None:
        if not self.is_terminal:
            return None
        columns, rows = os.get_terminal_size(self._outputs[0].fileno())
        return Terminal(rows=rows, columns=columns, type=os.getenv("TERM", "")[:100])

    def has_input(self, seconds: float) -> bool:
        return self._descriptor is None or bool(select.select([self._descriptor], [], [], seconds)[0])

    def read(self) -> bytes:
        """Past Python's buffer, whose lock a thread must not hold at the exit."""
        if self._descriptor is None:
            return bytes(self._input.read(CHUNK_BYTES))
        return os.read(self._descriptor, CHUNK_BYTES)

    def write(self, data: bytes, *, is_error: bool = False) -> None:
        output = self._outputs[is_error]
        output.flush()
        if (descriptor := _descriptor_of(output)) is not None and output in (sys.__stdout__, sys.__stderr__):
            while data:
                select.select([], [descriptor], [])
                data = data[os.write(descriptor, data) :]
        elif isinstance(output, io.TextIOBase) and not hasattr(output, "buffer"):
            output.write(data.decode(errors="replace"))
        else:
            getattr(output, "buffer", output).write(data)
            output.flush()

    @contextlib.contextmanager
    def raw(self) -> Iterator[None]:
        """Every key then goes to the job, Ctrl-C too."""
        import termios
        import tty

        assert self._descriptor is not None
        before = termios.tcgetattr(self._descriptor)
        tty.setraw(self._descriptor, termios.TCSANOW)  # which keeps what was typed ahead
        self._is_raw = True
        try:
            yield
        finally:
            self._is_raw = False
            with contextlib.suppress(termios.error):  # the terminal is gone
                termios.tcsetattr(self._descriptor, termios.TCSADRAIN, before)

    def on_its_own_line(self, sentence: str) -> str:
        return f"\r\n[{sentence}]\r\n" if self._is_raw else ""


def _descriptor_of(file: IO[Any]) -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return file.fileno()
    return None


class Escape:
    """Finds `~d` at the start of a line. `~~` there stands for `~`, as in ssh."""

    def __init__(self) -> None:
        self._is_at_start, self._holds_tilde = True, False
        self.was_typed = False

    def filter(self, typed: bytes) -> bytes:
        passed = bytearray()
        for key in typed:
            if self._holds_tilde and key == ord("d"):
                self.was_typed = True
                break
            if self._holds_tilde:
                passed += b"~" if key == ord("~") else bytes([ord("~"), key])
                self._holds_tilde = False
            elif self._is_at_start and key == ord("~"):
                self._holds_tilde = True
            else:
                passed.append(key)
            self._is_at_start = key in b"\r\n"
        return bytes(passed)
