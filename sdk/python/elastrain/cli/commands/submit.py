"""`submit`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain import InvalidInputError
from elastrain.cli.job_flags import DryRun, print_checked, takes_a_job
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.quota import warn_of_budget
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain import Submission


def _of_a_search(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="A search")


@takes_a_job
def submit(
    submission: "Submission",
    dry_run: DryRun = False,
    request_id: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A second submit with the same id makes no second job.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="One job for each value, or for each of 0..9. Repeat it for every combination.",
        ),
    ] = None,
    search: Annotated[
        list[str] | None,
        _of_a_search(
            "NAME=RANGE",
            "Let the cluster choose: 2..8, 0.0..0.5, log:1e-5..1e-1 or relu,gelu. Can be repeated.",
        ),
    ] = None,
    trials: Annotated[int | None, _of_a_search("N", "How many jobs the search makes. Default: 20.")] = None,
    at_once: Annotated[int | None, _of_a_search("N", "How many of them run together. Default: 4.")] = None,
    stop_early: Annotated[
        str | None, _of_a_search("METRIC", "Search by this metric, and stop the trials that fall behind.")
    ] = None,
    min_reports: Annotated[
        int | None, _of_a_search("N", "Stop no trial before it has reported that metric N times. Default: 2.")
    ] = None,
    by: Annotated[
        str | None,
        _of_a_search("METRIC", "Search by this metric, and stop none. Default: val_loss, or else loss."),
    ] = None,
    highest: Annotated[
        bool | None,
        typer.Option(
            "--highest/--lowest",
            help="Which is best. Default: by the metric's name.",
            rich_help_panel="A search",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Upload the working directory, queue a job, and print its id."""
    settings = {
        "trials": trials,
        "at_once": at_once,
        "by": by,
        "stop_early": stop_early,
        "highest_is_best": highest,
        "min_reports": min_reports,
    }
    if search and sweep:
        raise InvalidInputError("Give --sweep or --search, not both. A search takes lists too, as in a,b.")
    if search:
        return _submit_search(submission, search, settings, request_id, dry_run, as_json)
    if any(value is not None for value in settings.values()):
        raise InvalidInputError("--trials, --at-once, --stop-early and the like go with --search.")
    if sweep:
        return _submit_sweep(submission, sweep, request_id, dry_run, as_json)
    if dry_run:
        return print_checked(submission, as_json)

    with connect() as client:
        with showing_transfers(client, "Uploading"):
            job = client.submit(submission, request_id=request_id)
        warn_of_budget(client)
        return print_json(job.status()) if as_json else print(job.id)


def _submit_sweep(
    submission: "Submission", flags: list[str], request_id: str | None, dry_run: bool, as_json: bool
) -> None:
    import shlex

    from elastrain.base import sweep

    axes = sweep.read_axes(flags)
    specs = sweep.expand(submission.spec, axes)
    lines = (spec.shell_command or shlex.join(spec.argv) for spec in specs)
    if dry_run:
        for line in lines:
            say(f"Would run: {line}")
        return print_checked(submission, as_json)
    with connect() as client:
        with showing_transfers(client, "Uploading"):
            group = client.submit_sweep(axes, submission, request_id=request_id)
        warn_of_budget(client)
        jobs = group.jobs()
    say(f"The first job runs: {next(lines)}")
    say(f"The sweep has jobs {jobs[0].id} to {jobs[-1].id}. `elastrain compare {group.id}` ranks them.")
    return print_json({"id": group.id, "jobs": jobs}) if as_json else print(group.id)


def _submit_search(
    submission: "Submission",
    flags: list[str],
    settings: dict[str, Any],
    request_id: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    import shlex

    from elastrain.base import search_space, sweep

    space = sweep.split_flags("--search", flags)
    axes = [search_space.read_axis(name, text) for name, text in space.items()]
    search = search_space.complete(search_space.asked_for(axes, **settings), submission.spec)
    if dry_run:
        example = search_space.trial_spec(submission.spec, search_space.longest_values(axes))
        say(
            f"Would make {search.trials} trials, such as: {example.shell_command or shlex.join(example.argv)}"
        )
        return print_checked(submission, as_json)
    with connect() as client:
        with showing_transfers(client, "Uploading"):
            group = client.submit_search(space, submission, request_id=request_id, **settings)
        warn_of_budget(client)
        jobs = group.jobs()
    first = jobs[0].spec["command"]
    say(f"The first trial runs: {first if isinstance(first, str) else shlex.join(first)}")
    say(f"The cluster makes {search.trials} trials. `elastrain compare {group.id}` ranks them.")
    return print_json({"id": group.id, "jobs": jobs}) if as_json else print(group.id)
