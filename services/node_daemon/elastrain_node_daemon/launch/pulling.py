"""Pulls an image, and tells how far that has come."""

import contextlib
import os
import re
import select
import subprocess
import termios
import time
from collections.abc import Callable

from elastrain.base.errors import ElastrainError
from elastrain.base.units import format_size
from elastrain_node_daemon.launch.engine import Engine, complaint_in
from elastrain_node_daemon.sandbox.container import variables_for_engine

_POLL_SECONDS = 0.1
_KEPT_CHARACTERS = 8192
_ESCAPE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\r")
_SIZE = r"([\d.]+) ?([kKMGT]?)(i?)[bB]"
_LAYER = re.compile(r"(?:Copying blob )?([0-9a-f]{12})\b(.*)")
_BYTES = re.compile(f"{_SIZE} ?/ ?{_SIZE}")
_HAS_ARRIVED = re.compile("done|complete|Extracting|Verifying")


class Progress:
    """Reads the bars that either engine draws on a terminal."""

    def __init__(self) -> None:
        self._layers: dict[str, tuple[int, int]] = {}
        self._unfinished = self.last_lines = ""

    def read(self, output: str) -> None:
        *lines, rest = _ESCAPE.sub("\n", self._unfinished + output).split("\n")
        self._unfinished = rest[-_KEPT_CHARACTERS:]
        for line in filter(None, lines):
            if not (layer := _LAYER.match(line)):
                self.last_lines = f"{self.last_lines}\n{line}"[-_KEPT_CHARACTERS:]
            elif _HAS_ARRIVED.search(layer[2]):
                size = self._layers.get(layer[1], (0, 0))[1]
                self._layers[layer[1]] = size, size
            elif sizes := _BYTES.search(layer[2]):
                self._layers[layer[1]] = _bytes(*sizes.groups()[:3]), _bytes(*sizes.groups()[3:])

    def __str__(self) -> str:
        """The total grows, since an engine gives a layer's size only once it fetches that."""
        arrived, total = (sum(sizes[place] for sizes in self._layers.values()) for place in (0, 1))
        if not total:
            return "it asks the registry"
        return f"{format_size(arrived)} of {format_size(total)}{', unpacking' * (arrived >= total)}"


def pull(
    engine: Engine, name_in_full: str, should_stop: Callable[[], bool], tell: Callable[[str], object]
) -> None:
    """Raises ElastrainError with the engine's own words, also once `should_stop`."""
    with contextlib.ExitStack() as stack:
        screen, terminal = os.openpty()  # without one, neither engine counts bytes
        stack.callback(os.close, screen)
        with open(terminal, "wb") as output:
            termios.tcsetwinsize(terminal, (200, 160))
            process = subprocess.Popen(
                engine.pull_command(name_in_full),
                env=variables_for_engine() | {"TERM": "xterm"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        progress = _follow(process, screen, should_stop, tell)
    if process.returncode:
        raise ElastrainError(complaint_in(progress.last_lines))


def _follow(
    process: "subprocess.Popen[bytes]",
    screen: int,
    should_stop: Callable[[], bool],
    tell: Callable[[str], object],
) -> Progress:
    progress, began = Progress(), time.monotonic()
    told, told_at = "", began
    while True:
        if should_stop():
            raise ElastrainError("The pull was stopped.")
        if select.select([screen], [], [], _POLL_SECONDS)[0]:
            try:
                progress.read(os.read(screen, 65536).decode(errors="replace"))
            except OSError:  # so a terminal tells of its end
                process.wait()
                return progress
        elif process.poll() is not None:
            return progress
        # Ever less often, since `run` prints a line for each.
        if str(progress) != told and time.monotonic() - told_at > min(1 + (told_at - began) / 5, 15):
            tell(told := str(progress))
            told_at = time.monotonic()


def _bytes(number: str, prefix: str, is_binary: str) -> int:
    power = " KMGT".index(prefix.upper() or " ")
    return round(float(number) * int((1024 if is_binary else 1000) ** power))
