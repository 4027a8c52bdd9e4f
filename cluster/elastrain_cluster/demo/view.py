"""The demo on a terminal: a live picture, or a line for each change where that cannot be drawn."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from elastrain.base.job_status import DeviceStatus, JobStatus, Resize
from elastrain.base.units import format_duration
from elastrain_cluster.demo.story import Result, Scene

_COLOURS = {"alice": "cyan", "bob": "magenta"}
_LINE_EVERY_SECONDS = 10


@contextlib.contextmanager
def live(console: Console) -> Iterator[Callable[[Scene], None]]:
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as screen:
            yield lambda scene: screen.update(_picture(scene), refresh=True)
    else:
        yield _Lines(console).show


def summary(result: Result) -> str:
    sizes = " -> ".join(["1", *(str(resize.to_workers) for resize in result.resizes)])
    took = format_duration(result.seconds)
    same = result.elastic_sha256 == result.undisturbed_sha256
    return "\n".join(
        [
            f"Workers over {result.steps} steps: {sizes} (on CPU slots, in {took})",
            f"Test accuracy: {result.accuracy:.1%}",
            f"SHA-256, elastic:     {result.elastic_sha256}",
            f"SHA-256, undisturbed: {result.undisturbed_sha256}",
            "They are equal." if same else "They DIFFER.",
        ]
    )


def _picture(scene: Scene) -> Group:
    devices = Table.grid(expand=True)
    cards = []
    for device in (device for node in scene.nodes for device in node.devices):
        user, doing = _holder(device, scene.jobs)
        style = _COLOURS.get(user, "dim")
        cards.append(
            Panel(Text(f"{user}\n{doing}", style, justify="center"), title=device.id, border_style=style)
        )
        devices.add_column(ratio=1)
    devices.add_row(*cards)

    jobs = Table("job", "user", "state", "workers", "", "step", "loss", box=None, pad_edge=False)
    for job in scene.jobs:
        bar = ProgressBar(job.last_step or 1, job.step, width=16)
        cells = [job.user, job.state, str(len(job.workers))]
        jobs.add_row(job.name, *cells, bar, str(job.step), _loss(job), style=_COLOURS[job.user])
    resizes = [Text(_describe(resize)) for job in scene.jobs[:1] for resize in job.resizes]
    return Group(Text(scene.caption, "bold"), devices, jobs, Text(), *resizes)


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._began = self._last_progress = time.monotonic()
        self._caption = self._holders = ""
        self._resizes = 0

    def show(self, scene: Scene) -> None:
        job = scene.jobs[0]
        holders = " | ".join(
            " ".join([device.id, *_holder(device, scene.jobs)]).strip()
            for node in scene.nodes
            for device in node.devices
        )
        lines = [scene.caption] if scene.caption != self._caption else []
        lines += ["  " + _describe(resize) for resize in job.resizes[self._resizes :]]
        if holders != self._holders:
            lines.append("  " + holders)
        if job.step and not job.ended and time.monotonic() - self._last_progress > _LINE_EVERY_SECONDS:
            self._last_progress = time.monotonic()
            lines.append(
                f"  step {job.step}{f' of {job.last_step}' if job.last_step else ''}, loss {_loss(job)}"
            )
        self._caption, self._holders, self._resizes = scene.caption, holders, len(job.resizes)
        for line in lines:
            self._console.print(f"{time.monotonic() - self._began:4.0f}s {line}", soft_wrap=True)


def _holder(device: DeviceStatus, jobs: list[JobStatus]) -> tuple[str, str]:
    for job in jobs:
        for worker in job.workers + job.standby_workers:
            if worker.device == device.id:
                return job.user, worker.state.replace("_", " ")
    return "idle", ""


def _loss(job: JobStatus) -> str:
    return f"{job.metrics['loss']:.4f}" if "loss" in job.metrics else "-"


def _describe(resize: Resize) -> str:
    pause = format_duration(resize.pause_seconds)
    return (
        f"Step {resize.step}: {resize.from_workers} -> {resize.to_workers} workers, with a pause of {pause}."
    )
