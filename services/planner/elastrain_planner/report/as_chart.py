"""An answer as a picture: a Gantt chart, and below it the cost-time front if there is one."""

import itertools
import warnings
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from elastrain.base.errors import ElastrainError
from elastrain.base.units import count_of, format_duration
from elastrain_planner.model import Answer, Order, Plan
from elastrain_planner.wording import gpus_of, money, one_line

_WIDTH, _LANE_HEIGHT, _MOST_HEIGHT, _FRONT_HEIGHT = 11, 0.26, 40, 3.2  # inches
_LETTERS_ACROSS = 130
_LIMIT_COLOUR = "#b22222"


def draw_chart(order: Order, answer: Answer, path: Path) -> None:
    lanes = sum(lease.vm_type.lanes + 0.3 for lease in answer.plan.leases)
    heights = [min(1.2 + lanes * _LANE_HEIGHT, _MOST_HEIGHT), *[_FRONT_HEIGHT] * bool(answer.front)]
    # A `$` in a name or a price is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        _draw_gantt(panels[0], order, answer.plan, has_room=heights[0] < _MOST_HEIGHT)
        if answer.front:
            _draw_front(panels[1], order, answer)
        try:
            figure.savefig(path, dpi=100)
        except OSError as error:
            raise ElastrainError(f"Cannot write {path}: {error.strerror}.") from None


def _draw_gantt(axes: Axes, order: Order, plan: Plan, has_room: bool) -> None:
    shows_deadline = order.deadline is not None and order.deadline <= 2 * plan.makespan
    span = max(plan.makespan, order.deadline or 0) if shows_deadline else plan.makespan
    unit, unit_name = (3600, "hours") if span > 7200 else (60, "minutes")

    def box(start: int, end: int, top: float, bottom: float) -> list[tuple[float, float]]:
        return [(start / unit, top), (end / unit, top), (end / unit, bottom), (start / unit, bottom)]

    tops = list(itertools.accumulate((lease.vm_type.lanes + 0.3 for lease in plan.leases), initial=0.0))
    placed = {lease.id: (lease, top) for lease, top in zip(plan.leases, tops, strict=False)}
    paid = [box(lease.start, lease.end, top, top + lease.vm_type.lanes) for lease, top in placed.values()]
    axes.add_collection(PolyCollection(paid, facecolors="#dddddd", label="booting or idle"))
    boxes: dict[str, list[list[tuple[float, float]]]] = {}
    for run in plan.runs:
        lease, top = placed[run.lease]
        top, bottom = top + min(run.gpu_indexes), top + max(run.gpu_indexes) + 1
        boxes.setdefault(lease.vm_type.gpu_type, []).append(box(run.start, run.end, top, bottom))
        name, letters = one_line(run.task), int((run.end - run.start) / span * _LETTERS_ACROSS)
        if has_room and letters >= min(len(name), 5):
            label = name if len(name) <= letters else name[: letters - 1] + "\u2026"
            middle = (run.start + run.end) / 2 / unit
            axes.text(middle, (top + bottom) / 2, label, ha="center", va="center", size=7, in_layout=False)
    for index, (gpu_type, shapes) in enumerate(sorted(boxes.items())):
        colour = matplotlib.colormaps["tab20"](2 * index % 20 + 1)
        axes.add_collection(
            PolyCollection(shapes, facecolors=colour, edgecolors="white", label=one_line(gpu_type))
        )
    if order.deadline and shows_deadline:
        axes.axvline(order.deadline / unit, color=_LIMIT_COLOUR, linestyle="--", label="deadline")

    named = list(placed.values())[:: 1 + len(placed) // 200]
    labels = [one_line(f"{lease.id}  {gpus_of(lease.vm_type)}") for lease, _ in named]
    axes.set_yticks([top + lease.vm_type.lanes / 2 for lease, top in named], labels, size=8)
    title = (
        f"{count_of(len(plan.rented), 'VM')} for {money(plan.cost)}, done in {format_duration(plan.makespan)}"
    )
    axes.set(xlim=(0, 1.02 * span / unit), ylim=(tops[-1], -0.3), xlabel=unit_name, title=title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def _draw_front(axes: Axes, order: Order, answer: Answer) -> None:
    hours, costs = [plan.makespan / 3600 for plan in answer.front], [plan.cost for plan in answer.front]
    axes.step(hours, costs, "o-", where="post", markersize=4, label="plans found")
    axes.plot(answer.plan.makespan / 3600, answer.plan.cost, "*", markersize=14, label="this plan")
    if order.budget and order.budget <= 2 * costs[0]:
        axes.axhline(order.budget, color=_LIMIT_COLOUR, linestyle=":", label="budget")
    axes.set(xscale="log", xlabel="time until the last task ends", title="What it costs to finish sooner")
    if hours[-1] > 4 * hours[0]:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    else:
        axes.set_xscale("linear")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_duration(max(0, value) * 3600)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: money(value)))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
