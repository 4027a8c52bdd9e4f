"""Commands that look at jobs, or steer them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain.cli.output import JsonFlag, plain, print_json, print_table, say
from elastrain.errors import ElastrainError
from elastrain.units import count_of, format_duration, parse_duration

if TYPE_CHECKING:
    from elastrain.client import Client, Job
    from elastrain.job_status import JobStatus

JobId = Annotated[str, typer.Argument(metavar="ID", show_default=False)]
JobIds = Annotated[list[str], typer.Argument(metavar="ID...", show_default=False)]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return before its processes are gone.")]

_TABLE_ROWS = 50


def connect() -> "Client":
    from elastrain.client import Client

    return Client()


def jobs(
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's.")] = "",
    active: Annotated[bool, typer.Option("--active", help="Only those that have not ended.")] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Not only the newest {_TABLE_ROWS}.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List jobs: what runs, what waits, and why."""
    limit = None if everything or as_json else _TABLE_ROWS
    with connect() as client:
        found = client.jobs(user=user, active=active, limit=limit)
        if len(found) == limit:  # a job that has not ended is listed however old it is
            found += [job for job in client.jobs(user=user, active=True) if int(job.id) < int(found[-1].id)]
            say(f"Showing the newest {limit}, and all that have not ended. --all shows the rest.")
    if as_json:
        return print_json(found[::-1])
    if not found:
        return say("There are no jobs. Submit one with `elastrain submit -- python train.py`.")
    print_table(
        ["ID", "NAME", "USER", "STATE", "WORKERS", "STEP", "REASON"],
        [
            [j.id, j.name, j.user, j.state, f"{len(j.workers)} of {j.spec['workers']}", _steps(j), j.reason]
            for j in found[::-1]
        ],
    )


def status(job_id: JobId, as_json: JsonFlag = False) -> None:
    """Show one job: its state, workers, progress and resizes."""
    with connect() as client:
        job = client.job(job_id).status()
    if as_json:
        return print_json(job)
    facts = {
        "Job": f"{job.id} ({job.name}), of {job.user}",
        "State": f"{job.state}. {job.reason.split(' Its last line:')[0]}",
        "Queue": job.queue_place and f"place {job.queue_place}",
        "Workers": "{workers}, with {logical_workers} logical, and resize: {resize}".format(**job.spec),
        "Seed": job.seed,
        "Step": _steps(job) if job.step else None,
        "Metrics": ", ".join(f"{name} {value:.4g}" for name, value in job.metrics.items()) or None,
        "Weights": job.weights_sha256 and f"SHA-256 {job.weights_sha256}",
        "Submitted": job.submitted_at,
        "Started": job.started_at,
        "Should end": job.expected_end_at,
        "Ended": job.ended_at,
    }
    for label, fact in facts.items():
        if fact is not None:
            print(plain(f"{label:<10} {fact}"))
    if workers := job.workers + job.standby_workers:
        print()
        rows = [[w.rank, w.node, w.device or "-", w.pid or "-", w.state.replace("_", " ")] for w in workers]
        print_table(["RANK", "NODE", "DEVICE", "PID", "STATE"], rows)
    if job.resizes:
        print()
        rows = [
            [f"{r.from_workers} -> {r.to_workers}", r.step, format_duration(r.pause_seconds)]
            for r in job.resizes[-10:]
        ]
        print_table(["RESIZE", "AT STEP", "PAUSE"], rows)
    if job.error_output:
        print("\n" + plain(job.error_output.rstrip()))


def logs(
    job_id: JobId, follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False
) -> None:
    """Print a job's output."""
    with connect() as client:
        for chunk in client.job(job_id).logs(follow=follow):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def outputs(
    job_id: JobId,
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Download the files that a job made, and list them."""
    with connect() as client:
        job = client.job(job_id)
        ended = job.status().ended
        paths = job.download_outputs(folder)
    if not ended:
        say(f"Job {job_id} has not ended. Its files are collected when its workers stop.")
    elif not paths:
        say(f"Job {job_id} made no files.")
    if as_json:
        return print_json([str(path) for path in paths])
    for path in paths:
        print(plain(str(path)))


def events(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None, as_json: JsonFlag = False
) -> None:
    """List what has happened to a job, or in the whole cluster."""
    with connect() as client:
        found = client.events(job_id)
    if as_json:
        return print_json(found)
    print_table(
        ["TIME", "JOB", "EVENT"], [[each.time[:19] + "Z", each.job or "-", each.message] for each in found]
    )


def wait(
    job_ids: JobIds,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after, say, 10m.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait for jobs to end. Exits with 0 only if all of them succeeded."""
    import time

    deadline = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    with connect() as client:
        awaited = [client.job(client.job(job_id).status().id) for job_id in job_ids]  # a typo fails at once
        try:
            ended = [job.wait(deadline - time.monotonic()) for job in awaited]
        except TimeoutError as error:
            raise ElastrainError(str(error)) from None
    for job in ended:
        say(f"Job {job.id} {job.state}. {job.reason}")
    if as_json:
        print_json(ended)
    raise typer.Exit(0 if all(job.state == "succeeded" for job in ended) else 1)


def cancel(job_id: JobId, no_wait: NoWait = False, as_json: JsonFlag = False) -> None:
    """End a job and all of its processes."""
    _steer(job_id, lambda job: job.cancel(wait=not no_wait), as_json)


def pause(job_id: JobId, no_wait: NoWait = False, as_json: JsonFlag = False) -> None:
    """Checkpoint a job, and free its devices until it is resumed."""
    _steer(job_id, lambda job: job.pause(wait=not no_wait), as_json)


def resume(job_id: JobId, as_json: JsonFlag = False) -> None:
    """Queue a paused job again."""
    _steer(job_id, lambda job: job.resume(), as_json)


def resize(
    job_id: JobId,
    workers: Annotated[str, typer.Argument(metavar="N|MIN..MAX", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Set a job's number of workers, or its range."""
    with connect() as client:
        job = client.job(job_id).resize(workers)
    say(f"Job {job.id} is set to {job.spec['workers']}, and has {count_of(len(job.workers), 'worker')} now.")
    if as_json:
        print_json(job)


def priority(
    job_id: JobId,
    level: Annotated[str, typer.Argument(metavar="low|normal|high|urgent", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Order your own jobs. An admin can also make one urgent, which puts it before everyone's share."""
    with connect() as client:
        job = client.job(job_id).set_priority(level)
    say(f"Job {job.id} has {job.spec['priority']} priority.")
    if as_json:
        print_json(job)


def _steer(job_id: str, action: Callable[["Job"], "JobStatus"], as_json: bool) -> None:
    with connect() as client:
        job = action(client.job(job_id))
    say(f"Job {job.id} is {job.state}. {job.reason}")
    if as_json:
        print_json(job)


def _steps(job: "JobStatus") -> str:
    if job.last_step and job.last_step != job.step:
        return f"{job.step}/{job.last_step}"
    return str(job.step or "-")
