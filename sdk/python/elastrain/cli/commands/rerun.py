"""`rerun`."""

from typing import Annotated, Any

import typer

from elastrain.cli.job_flags import takes_changes_to_a_job
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.quota import warn_of_budget
from elastrain.cli.targets import JobId, connect, one_job


@takes_changes_to_a_job
def rerun(
    changes: dict[str, Any],
    job_id: JobId,
    from_checkpoint: Annotated[
        bool, typer.Option("--from-checkpoint", help="Go on from that job's last checkpoint.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what could change the result. If any, exit with 1.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Queue a new job with the same files, seed, settings and inputs, less what the flags change.

    It prints the new job's id, and first says what could lead to another result.
    """
    with connect() as client:
        job = one_job(client, job_id)
        if not dry_run:
            with showing_transfers(client, "Uploading"):
                again = job.rerun(from_checkpoint=from_checkpoint, **changes)
            warn_of_budget(client)
            return print_json(again.status()) if as_json else print(again.id)
        warnings = job.check_rerun(from_checkpoint=from_checkpoint, **changes)
    if as_json:
        print_json({"warnings": warnings})
    for sentence in warnings or ["Nothing that the cluster knows of has changed."]:
        say(sentence)
    raise typer.Exit(1 if warnings else 0)
