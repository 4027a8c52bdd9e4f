"""`elastrain simulate`: replays a trace of jobs through the scheduler. It needs no cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import InvalidInputError
from elastrain.base.units import count_of, format_duration
from elastrain.cli.output import JsonFlag, print_json, print_table, say

if TYPE_CHECKING:
    from elastrain_gpu_expander.simulation.report import Report

_CHART_SUFFIXES = (".svg", ".png", ".pdf")
_MOST_GPUS = 100_000


def simulate(
    workload: Annotated[
        Path, typer.Argument(metavar="WORKLOAD.csv", help="The jobs, and when they come.", show_default=False)
    ],
    profiles: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds step_times.csv, or is that file.", show_default=False)
    ],
    nodes: Annotated[int, typer.Option(metavar="N", help="How many nodes the cluster has.")] = 16,
    gpus_per_node: Annotated[int, typer.Option(metavar="N", help="How many GPUs each has.")] = 4,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help="elastrain, fifo, tiresias or optimus.")
    ] = "elastrain",
    rules: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="published: a round every 60s, and each change stops a job for 30s. "
            "live: woken by events, and a job trains on while new workers start.",
        ),
    ] = "published",
    speeds: Annotated[
        str, typer.Option(metavar="given|learnt", help="Whether elastrain has to measure them.")
    ] = "given",
    lengths: Annotated[
        str, typer.Option(metavar="known|unknown", help="Whether elastrain sees a started job's last step.")
    ] = "known",
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the timeline as .svg, .png or .pdf.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace of jobs through the real scheduler, or through a published one."""
    from elastrain_gpu_expander.simulation import policies, report, trace
    from elastrain_gpu_expander.simulation.rules import LIVE, PUBLISHED

    policy = _choice("--policy", policy, *policies.NAMES)
    rules = _choice("--rules", rules, "published", "live")
    chosen = (PUBLISHED if rules == "published" else LIVE).knowing(
        speeds=_choice("--speeds", speeds, "given", "learnt") == "given",
        lengths=_choice("--lengths", lengths, "known", "unknown") == "known",
    )
    if policy != "elastrain" and chosen != PUBLISHED:
        raise InvalidInputError(
            f"--policy {policy} runs only as published. Leave out --rules, --speeds and --lengths."
        )
    for flag, count in [("--nodes", nodes), ("--gpus-per-node", gpus_per_node)]:
        if count < 1:
            raise InvalidInputError(f"{flag}: {count} is too few. Give 1 or more.")
    if nodes * gpus_per_node > _MOST_GPUS:
        raise InvalidInputError(f"--nodes: {nodes} of {gpus_per_node} GPUs each is over {_MOST_GPUS} GPUs.")
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise InvalidInputError(f'--chart: "{chart}" must end in .svg, .png or .pdf.')
    if chart and not chart.parent.is_dir():
        raise InvalidInputError(f'--chart: there is no folder "{chart.parent}". Make it first.')

    jobs = trace.read_workload(workload, trace.read_profiles(profiles))
    cluster = trace.uniform_nodes(nodes, gpus_per_node)
    runs = policies.replay_with(policy, jobs, cluster, chosen)
    result = report.summarise(policy, runs, cluster)
    if chart:
        from elastrain_gpu_expander.simulation.timeline import draw_timeline

        draw_timeline(runs, cluster, f"Simulation: {policy} on {workload.name}", chart)
        say(f"Drew {chart}.")
    if as_json:
        return print_json(result)
    print(f"Simulation of {count_of(len(jobs), 'job')} on {nodes} x {gpus_per_node} GPUs, {rules} rules\n")
    return _print_report(result)


def _choice(flag: str, value: str, *choices: str) -> str:
    if value.strip().lower() not in choices:
        raise InvalidInputError(f'{flag}: "{value}" is not known. Choose from {", ".join(choices)}.')
    return value.strip().lower()


def _print_report(report: "Report") -> None:
    def duration(seconds: float) -> str:
        return f"{seconds:.0f} s ({format_duration(seconds)})"

    rows = [
        ["Mean completion time", duration(report.mean_jct_seconds)],
        ["99th percentile", duration(report.p99_jct_seconds)],
        ["Makespan", duration(report.makespan_seconds)],
        ["Utilisation", f"{report.utilisation:.1%}"],
        ["Resizes", str(report.resizes)],
        ["Fairness (1 is even)", f"{report.fairness:.2f}"],
    ]
    print_table(["Policy", report.policy], rows)
