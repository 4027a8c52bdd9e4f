"""Convergence plots for the planner's benchmarks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Curve = Sequence[tuple[float, float]]  # (time or iteration, percent above the reference), at each improvement


def plot_convergence(
    path: Path,
    panels: Mapping[str, Mapping[str, Sequence[Curve]]],
    x_label: str,
    y_label: str,
    columns: int = 3,
) -> None:
    """One panel for each case, and one line for each algorithm: the mean over its seeds."""
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3.2 * columns, 2.4 * rows + 0.4), layout="constrained")
    for index, (title, algorithms) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=title, xscale="log")
        last = max(curve[-1][0] for curves in algorithms.values() for curve in curves)
        for name, curves in algorithms.items():
            steps = np.geomspace(max(1e-3, *(curve[0][0] for curve in curves)), max(last, 1e-3) * 1.01, 200)
            values = [
                np.array(curve)[np.searchsorted(np.array(curve)[:, 0], steps, "right") - 1, 1]
                for curve in curves
            ]
            axes.plot(steps, np.mean(values, axis=0), label=name)
        axes.tick_params(which="minor", labelbottom=False)
        if last < 20 * axes.get_xlim()[0]:  # too narrow for two powers of ten
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        if axes.get_ylim()[1] > 20:
            axes.set_yscale("symlog", linthresh=1)
            axes.set_ylim(bottom=0)
    figure.axes[0].legend(fontsize="small")
    figure.supxlabel(x_label)
    figure.supylabel(y_label)
    figure.savefig(path, dpi=80)
