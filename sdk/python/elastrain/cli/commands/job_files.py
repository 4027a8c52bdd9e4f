"""`logs`, `outputs` and `clean`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from elastrain import InvalidInputError, NotFoundError
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, plain, print_json, say
from elastrain.cli.targets import JobId, JobIds, all_jobs, connect, is_sweep, one_job

Run = Annotated[
    int | None,
    typer.Option(
        min=1, max=10**9, metavar="N", help="Of a job that started again from the top, its Nth run."
    ),
]


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, max=10**9, metavar="N", help="The last N lines.")
    ] = None,
    worker: Annotated[int, typer.Option(min=0, max=10**9, metavar="RANK", help="0 is the chief.")] = 0,
    data_worker: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="The job's Nth data worker.")
    ] = None,
    run: Run = None,
) -> None:
    """Print a job's output."""
    with connect() as client:
        for chunk in one_job(client, job_id).logs(
            follow=follow, tail=tail, worker=worker, data_worker=data_worker or 0, run=run or 0
        ):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def outputs(
    job_id: JobId,
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Its last checkpoint, as files that the framework loads.")
    ] = False,
    code: Annotated[bool, typer.Option("--code", help="The files that it was given.")] = False,
    run: Run = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files in DIR that no download wrote.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Download the files that a job has made so far, and list them. A sweep's jobs get a folder each."""
    if code and (checkpoint or run):
        raise InvalidInputError(
            "--code does not go with --checkpoint or --run. Give each a folder of its own."
        )
    paths = []
    with connect() as client:
        for job in all_jobs(client, [job_id]):
            ended, place = job.status().ended, folder / job.id if is_sweep(job_id) else folder
            with showing_transfers(client, f"Job {job.id}"):
                if code:
                    fetched = job.download_code(place, overwrite=overwrite)
                else:
                    download = job.download_checkpoint if checkpoint else job.download_outputs
                    fetched = download(place, run=run or 0, overwrite=overwrite)
            paths += fetched
            if not (ended or code):
                say(f"Job {job.id} has not ended, so it may make more.")
            elif not (fetched or checkpoint):
                say(f"Job {job.id} {'was given' if code else 'made'} no files.")
    if checkpoint and not paths:
        raise NotFoundError(f"{job_id if is_sweep(job_id) else f'Job {job.id}'} has saved no checkpoint.")
    if as_json:
        return print_json([str(path) for path in paths])
    for path in paths:
        print(plain(str(path)).replace("\n", "\\n"))


def clean(job_ids: JobIds) -> None:
    """Delete the logs, outputs and checkpoints of jobs that have ended. It cannot be undone."""
    with connect() as client:
        for job in all_jobs(client, job_ids):
            say(f"The files of job {job.clean().id} are deleted.")
