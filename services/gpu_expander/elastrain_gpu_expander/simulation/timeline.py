"""A replay as a picture: which job held each GPU when, above how many jobs ran and waited."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import matplotlib
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from elastrain.base.errors import InvalidInputError
from elastrain_gpu_expander.model.snapshot import Node
from elastrain_gpu_expander.simulation.run import Run

_HOUR = 3600


def draw_timeline(runs: Sequence[Run], nodes: Sequence[Node], title: str, path: Path) -> None:
    rows = {device.id: n for n, device in enumerate(device for node in nodes for device in node.devices)}
    figure = Figure(figsize=(11, 6), layout="constrained")
    gpus, counts = figure.subplots(2, 1, sharex=True, height_ratios=[4, 1])
    palette = matplotlib.colormaps["tab20"]
    boxes, colours = [], []
    for n, run in enumerate(runs):
        for span in run.spans:
            left, right, row = span.start_seconds / _HOUR, span.end_seconds / _HOUR, rows[span.device_id]
            boxes.append([(left, row), (right, row), (right, row + 1), (left, row + 1)])
            colours.append(palette(n % palette.N))
    gpus.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
    gpus.set(ylim=(0, len(rows)), ylabel="GPU, coloured by job")
    gpus.set_title(title, parse_math=False)

    ends = [(run.end_seconds, -1) for run in runs]
    submitted = [(run.trace.submit_seconds, 1) for run in runs]
    started = [(min(span.start_seconds for span in run.spans), 1) for run in runs]
    for label, beginnings in [("submitted", submitted), ("started", started)]:
        times, steps = zip(*sorted(beginnings + ends), strict=True)
        counts.step([time / _HOUR for time in times], list(accumulate(steps)), where="post", label=label)
    counts.set(xlabel="hours", ylabel="unfinished jobs", ylim=(0, None))
    counts.legend(loc="upper right")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise InvalidInputError(f"--chart: {path}: {error.strerror}.") from None
