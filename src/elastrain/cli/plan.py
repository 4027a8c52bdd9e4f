"""`elastrain plan`: the cheapest cloud leases for a list of tasks. It needs no cluster."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from elastrain.cli.output import JsonFlag, console, plain, print_json, print_table, say
from elastrain.errors import ElastrainError, InvalidInputError

if TYPE_CHECKING:
    from elastrain_planner.model import Algorithm, Answer, Options, Order

T = TypeVar("T")

_CHART_SUFFIXES = (".svg", ".png", ".pdf")
_MOST_WARNINGS = 10
_SEARCH = "Search"


def plan(
    tasks: Annotated[Path, typer.Argument(help="The task file: YAML, or CSV.", show_default=False)],
    prices: Annotated[
        list[str],
        typer.Option(
            metavar="FILE|URL", help="A price list in SkyPilot's catalogue format. Repeat for more."
        ),
    ],
    deadline: Annotated[
        str | None, typer.Option(metavar="8h", help="Find the cheapest plan that ends within this time.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="DOLLARS", help="The most to spend. Alone, it finds the fastest plan."),
    ] = None,
    region: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Lease only here. Repeat for more.")
    ] = None,
    spot: Annotated[bool | None, typer.Option(help="Allow spot VMs.", show_default=False)] = None,
    front: Annotated[
        bool, typer.Option("--front", help="Also show what finishing sooner or later costs.")
    ] = False,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the plan as .svg, .png or .pdf.")
    ] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="10s", help="How long to search. Default: 10s.", rich_help_panel=_SEARCH),
    ] = None,
    iterations: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Stop by count, so that a seed repeats a plan.", rich_help_panel=_SEARCH
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.", rich_help_panel=_SEARCH)] = 0,
    algorithm: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="auto, gaacoa, genetic, ant-colony, annealing, greedy or per-task.",
            rich_help_panel=_SEARCH,
        ),
    ] = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Find the cheapest cloud VMs to lease for a list of tasks.

    Flags override the task file. If no plan meets the limits, it prints the nearest and exits with 1.
    """
    from elastrain.units import parse_duration
    from elastrain_planner.files.order import read_order
    from elastrain_planner.files.tasks import parse_budget, parse_deadline
    from elastrain_planner.model import Options, SpotRisk
    from elastrain_planner.validation import validate

    seconds = _flag("--time-limit", time_limit, parse_duration)
    options = Options(_algorithm(algorithm), seconds, iterations, seed, front)
    if chart:
        _check_chart_path(chart)
    order, warnings = read_order(tasks, prices)
    order = replace(
        order,
        deadline=_flag("--deadline", deadline, parse_deadline) or order.deadline,
        budget=_flag("--budget", budget, parse_budget) or order.budget,
        regions=tuple(region or order.regions),
        spot_risk=order.spot_risk if spot is None else (order.spot_risk or SpotRisk()) if spot else None,
    )
    for warning in warnings[:_MOST_WARNINGS]:
        say(f"Warning: {warning}")
    validate(order, options)  # before the slow import of the search

    answer = _search(order, options)
    _print_answer(order, answer, as_json)
    if chart:
        from elastrain_planner.report.as_chart import draw_chart

        draw_chart(order, answer, chart)
    if answer.shortfall:
        raise ElastrainError(answer.shortfall)


def _flag(name: str, text: str | None, parser: Callable[[str], T]) -> T | None:
    from elastrain.yaml_file import Value

    return None if text is None else Value(text, name).parse(parser)


def _algorithm(name: str) -> "Algorithm":
    from elastrain_planner.model import Algorithm

    try:
        return Algorithm(name.lower())
    except ValueError:
        names = ", ".join(algorithm.value for algorithm in Algorithm)
        raise InvalidInputError(f'--algorithm: there is no "{name}". There are: {names}.') from None


def _check_chart_path(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise InvalidInputError(f'--chart: "{path}" must end in one of {", ".join(_CHART_SUFFIXES)}.')
    if not path.parent.is_dir():
        raise InvalidInputError(f'--chart: there is no folder "{path.parent}". Make it first.')


def _search(order: "Order", options: "Options") -> "Answer":
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from elastrain_planner.planning import Watcher, make_plan
    from elastrain_planner.wording import money

    stderr = console(stderr=True)
    columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task("Planning", total=None)

        class Bar(Watcher):
            def compiling(self) -> None:
                say("Compiling the search. This takes some seconds, once, and is outside the time limit.")

            def searching(self, share_of_time: float, least_cost: float | None) -> None:
                text = "Searching" if least_cost is None else f"Searching: {money(least_cost)}"
                by_the_clock = options.time_limit is not None or options.iterations is None
                progress.update(
                    bar, description=text, completed=share_of_time, total=1 if by_the_clock else None
                )

        return make_plan(order, options, Bar())


def _print_answer(order: "Order", answer: "Answer", as_json: bool) -> None:
    from elastrain_planner.report import as_text
    from elastrain_planner.report.as_json import answer_json

    if as_json:
        print_json(answer_json(order, answer))
    else:
        print_table(as_text.LEASE_HEADER, as_text.lease_rows(answer.plan))
        width = min(shutil.get_terminal_size((100, 0)).columns, 140)
        print("", *map(plain, as_text.gantt_lines(answer.plan, width)), "", sep="\n")
        if answer.front:
            print_table(as_text.FRONT_HEADER, as_text.front_rows(answer))
            print()
        print(*as_text.summary_lines(order, answer), sep="\n")
    sys.stdout.flush()
