"""`compare` and `history`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import InvalidInputError
from elastrain.base.units import count_of
from elastrain.cli.job_text import short, state_of
from elastrain.cli.live import WatchFlag, show
from elastrain.cli.output import CsvFlag, JsonFlag, print_csv, print_json, print_table, say
from elastrain.cli.targets import JobIds, all_jobs, connect, is_sweep

if TYPE_CHECKING:
    from elastrain import Client, Comparison, JobStatus, Sweep

_COMPARED_METRICS = 6
_JOBS_SIDE_BY_SIDE = 6


def compare(
    job_ids: JobIds,
    by: Annotated[str | None, typer.Option(metavar="METRIC", help="Default: val_loss, or else loss.")] = None,
    highest: Annotated[
        bool | None, typer.Option("--highest/--lowest", help="Which is best. Default: by the metric's name.")
    ] = None,
    watch: WatchFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank a sweep's jobs, or any jobs, best first. Of the latter it also shows what differs between them."""

    def draw() -> bool:
        try:
            return draw_by(by)
        except InvalidInputError:
            if not (watch and by) or draw_by(None):  # or else the metric may yet come
                raise
            return False

    def draw_by(metric: str | None) -> bool:
        if len(job_ids) == 1 and is_sweep(job_ids[0]):
            return _show_sweep(client.sweep(job_ids[0]), metric, highest, as_json)
        return _show_jobs(client, job_ids, metric, highest, as_json)

    with connect() as client:
        show(draw, watch)


def _show_sweep(sweep: "Sweep", by: str | None, highest: bool | None, as_json: bool) -> bool:
    """True once it has ended."""
    search, ranking = sweep.search(), sweep.ranking(by, highest_first=highest)
    print_json(ranking.jobs) if as_json else _print_ranking(ranking.jobs, ranking.metrics)
    say(ranking.summary)
    if search:
        early = sum(job.stopped_early for job in ranking.jobs)
        made = f"The search has made {search.made_trials} of {count_of(search.trials, 'trial')}"
        say(f"{made}, and stopped {early} early. {search.reason or ''}".strip())
    return all(job.ended for job in ranking.jobs) and (search is None or search.closed)


def _show_jobs(
    client: "Client", texts: list[str], by: str | None, highest: bool | None, as_json: bool
) -> bool:
    found = client.compare(texts, by, highest_first=highest)
    if as_json:
        differences = found.differences.items()
        print_json(
            [
                vars(job) | {"differences": {label: of.get(job.id) for label, of in differences}}
                for job in found.jobs
            ]
        )
    else:
        _print_ranking(found.jobs, found.metrics, with_names=True)
        _print_differences(found)
    say(found.summary)
    return all(job.ended for job in found.jobs)


def _print_ranking(jobs: "Sequence[JobStatus]", metrics: list[str], *, with_names: bool = False) -> None:
    metrics, axes = metrics[:_COMPARED_METRICS], sorted({name for job in jobs for name in job.parameters})
    rows = [
        [
            job.id,
            *[job.name] * with_names,
            *(short(job.parameters.get(axis, "-")) for axis in axes),
            *(f"{job.metrics[name]:.4g}" if name in job.metrics else "-" for name in metrics),
            state_of(job),
        ]
        for job in jobs
    ]
    print_table(["ID", *["NAME"] * with_names, *axes, *metrics, "STATE"], rows)


def _print_differences(found: "Comparison") -> None:
    shown = [job.id for job in found.jobs[:_JOBS_SIDE_BY_SIDE]]
    rows = [
        [label, *(short(of.get(job_id, "-")) for job_id in shown)]
        for label, of in found.differences.items()
        if len({of.get(job_id) for job_id in shown}) > 1
    ]
    if rows:
        print()
        print_table(["DIFFERS", *shown], rows)
    if len(shown) < len(found.jobs):
        say(f"Only the first {len(shown)} jobs are side by side. --json has them all.")
    elif not rows and len(shown) > 1:
        say("Their flags, settings, inputs, code, libraries and devices are the same.")
    if found.more_differences:
        say(f"{count_of(found.more_differences, 'more difference')} left out.")


def history(job_ids: JobIds, as_json: JsonFlag = False, as_csv: CsvFlag = False) -> None:
    """List every row of a job's metrics. For several jobs or a sweep, each row also names its job."""
    if as_json and as_csv:
        raise InvalidInputError("Give --json or --csv, not both.")
    is_several = len(job_ids) > 1 or is_sweep(job_ids[0])
    with connect() as client:
        rows = [
            {"job": job.id} | row if is_several else row
            for job in all_jobs(client, job_ids)
            for row in job.history()
        ]
    if as_json:
        return print_json(rows)
    header = list(dict.fromkeys(name for row in rows for name in row)) or ["step", "time"]
    if as_csv:
        return print_csv(header, ([row.get(name) for name in header] for row in rows))
    if not rows:
        return say("There are no metrics yet. A program records some with `elastrain.report`.")
    return print_table(header, ([_cell(row.get(name, "-")) for name in header] for row in rows))


def _cell(value: object) -> object:
    return f"{value:.5g}" if isinstance(value, float) else value
