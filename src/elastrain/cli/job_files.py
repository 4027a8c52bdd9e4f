"""`logs`, `outputs` and `clean`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, plain, print_json, say
from elastrain.cli.targets import JobId, JobIds, all_jobs, connect, is_sweep, one_job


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
) -> None:
    """Print a job's output."""
    with connect() as client:
        for chunk in one_job(client, job_id).logs(
            follow=follow, tail=tail, worker=worker, data_worker=data_worker or 0
        ):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def outputs(
    job_id: JobId,
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Download the files that a job has made so far, and list them. A sweep's jobs get a folder each."""
    paths = []
    with connect() as client:
        for job in all_jobs(client, [job_id]):
            ended = job.status().ended
            with showing_transfers(client, f"Job {job.id}"):
                paths += (fetched := job.download_outputs(folder / job.id if is_sweep(job_id) else folder))
            if not ended:
                say(f"Job {job.id} has not ended, so it may make more.")
            elif not fetched:
                say(f"Job {job.id} made no files.")
    if as_json:
        return print_json([str(path) for path in paths])
    for path in paths:
        print(plain(str(path)))


def clean(job_ids: JobIds) -> None:
    """Delete the logs, outputs and checkpoints of jobs that have ended. It cannot be undone."""
    with connect() as client:
        for job in all_jobs(client, job_ids):
            say(f"The files of job {job.clean().id} are deleted.")
