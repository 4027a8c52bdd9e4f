"""`submit`."""

from typing import TYPE_CHECKING, Annotated

import typer

from elastrain.cli.job_flags import DryRun, print_checked, takes_a_job
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain import Submission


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
    as_json: JsonFlag = False,
) -> None:
    """Upload the working directory, queue a job, and print its id."""
    if sweep:
        return _submit_sweep(submission, sweep, request_id, dry_run, as_json)
    if dry_run:
        return print_checked(submission, as_json)

    with connect() as client:
        with showing_transfers(client, "Uploading"):
            job = client.submit(submission, request_id=request_id)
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
        jobs = group.jobs()
    say(f"The first job runs: {next(lines)}")
    say(f"The sweep has jobs {jobs[0].id} to {jobs[-1].id}. `elastrain compare {group.id}` ranks them.")
    return print_json({"id": group.id, "jobs": jobs}) if as_json else print(group.id)
