"""What moves in a terminal: screens that refresh, and progress bars. A pipe gets neither."""

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain.cli.output import console, plain

if TYPE_CHECKING:
    from elastrain import Client

WatchFlag = Annotated[bool, typer.Option("--watch", "-w", help="Show it again as it changes, until Ctrl-C.")]

_REFRESH_SECONDS = 1.0
_QUICK_BYTES = 4 * 1024**2


class _Screen(io.StringIO):
    def isatty(self) -> bool:
        return bool(sys.__stdout__ and sys.__stdout__.isatty())


def show(draw: Callable[[], bool | None], watch: bool) -> None:
    """`draw` prints, and returns True when there will be nothing new."""
    if not watch:
        draw()
        return
    shown = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            with (
                contextlib.redirect_stdout(_Screen()) as screen,
                contextlib.redirect_stderr(io.StringIO()) as notes,
            ):
                is_final = draw()
            if (text := screen.getvalue() or notes.getvalue()) != shown:
                _replace_screen(text) if sys.stdout.isatty() else print(text, flush=True)
            if is_final:
                return
            shown = text
            time.sleep(_REFRESH_SECONDS)


def _replace_screen(text: str) -> None:
    lines, room = text.splitlines(), shutil.get_terminal_size().lines - 1
    if len(lines) > room > 2:
        lines = [lines[0], f"({len(lines) - room + 2} lines do not fit)", *lines[2 - room :]]
    print("\x1b[H" + "".join(f"{line}\x1b[K\n" for line in lines) + "\x1b[J", end="", flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float | None], None]]:
    """Yields a function of the label, what is done and the total. The bar appears at its first call."""
    with contextlib.ExitStack() as stack:
        bars: list[tuple[Any, Any]] = []

        def update(label: str, done: float, total: float | None) -> None:
            if not sys.stderr.isatty():
                return
            if not bars:
                from rich import progress

                columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
                columns += [progress.TaskProgressColumn(), progress.TimeRemainingColumn()]
                bar = progress.Progress(
                    *columns, console=console(stderr=True), transient=True, redirect_stdout=False
                )
                bars.append((stack.enter_context(bar), bar.add_task("", total=total)))
            bars[0][0].update(bars[0][1], description=plain(label), completed=done, total=total)

        yield update


@contextlib.contextmanager
def showing_transfers(client: "Client", label: str) -> Iterator[None]:
    with progress_bar() as update:

        def on_transfer(done_bytes: int, total_bytes: int) -> None:
            if total_bytes > _QUICK_BYTES:
                update(label, done_bytes, total_bytes)

        with client.reporting_transfers(on_transfer):
            yield
