"""Commands that steer jobs, or wait for them."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ConflictError, ElastrainError
from elastrain.base.units import count_of, parse_duration
from elastrain.cli.live import progress_bar
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.targets import JobId, JobIds, all_jobs, connect, is_sweep, one_job

if TYPE_CHECKING:
    from elastrain import Job, JobStatus

NoWait = Annotated[bool, typer.Option("--no-wait", help="Return before its processes are gone.")]


def wait(
    job_ids: JobIds,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after, say, 10m.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait for jobs to end. Exits with 0 only if all of them succeeded."""
    deadline = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    ended: list[JobStatus] = []
    with connect() as client, progress_bar() as update:
        awaited = all_jobs(client, job_ids)
        while len(ended) < len(awaited):
            job, left = awaited[len(ended)], deadline - time.monotonic()
            try:
                ended.append(job.wait(min(left, 1) if sys.stderr.isatty() else left))
            except TimeoutError as error:
                if time.monotonic() >= deadline:
                    raise ElastrainError(str(error)) from None
                now = job.status()
                done = len(ended) + (now.step / now.last_step if now.last_step else 0)
                update(f"Job {job.id} is {now.state}", done, len(awaited) if done else None)
    for each in ended:
        say(f"Job {each.id} {each.state}. {each.reason}")
    if as_json:
        print_json(ended)
    raise typer.Exit(0 if all(each.state == "succeeded" for each in ended) else 1)


def cancel(job_ids: JobIds, no_wait: NoWait = False, as_json: JsonFlag = False) -> None:
    """End jobs and all of their processes."""
    with connect() as client:
        chosen = all_jobs(client, job_ids)
        for text in job_ids:
            (client.sweep(text) if is_sweep(text) else client.job(text)).cancel(wait=False)
        _report([job.status() if no_wait else job.wait() for job in chosen], job_ids, as_json)


def pause(
    job_ids: JobIds,
    force: Annotated[
        bool, typer.Option("--force", help="Stop them at once, even if that loses their work.")
    ] = False,
    no_wait: NoWait = False,
    as_json: JsonFlag = False,
) -> None:
    """Checkpoint jobs, and free their devices until they are resumed. A job that could not resume runs on."""
    _steer(job_ids, lambda job: job.pause(wait=not no_wait, force=force), as_json)


def resume(
    job_ids: JobIds,
    inexact: Annotated[
        bool,
        typer.Option(
            "--inexact",
            help="Go on although the libraries, the type of device or the data have changed, or some state "
            "was not kept. The job is then marked as inexact.",
        ),
    ] = False,
    time_limit: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="A new limit for all of its starts, as for a job that ran out of time."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue paused jobs again."""

    def is_meant(status: "JobStatus") -> bool:
        return not status.ended or bool(time_limit and status.out_of_time)

    _steer(job_ids, lambda job: job.resume(inexact=inexact, time_limit=time_limit), as_json, is_meant)


def resize(
    job_id: JobId,
    workers: Annotated[str, typer.Argument(metavar="N|MIN..MAX", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Set a job's number of workers, or its range."""
    with connect() as client:
        job = one_job(client, job_id).resize(workers)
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
        job = one_job(client, job_id).set_priority(level)
    say(f"Job {job.id} has {job.spec['priority']} priority.")
    if as_json:
        print_json(job)


def _steer(
    job_ids: list[str],
    action: Callable[["Job"], "JobStatus"],
    as_json: bool,
    is_meant: Callable[["JobStatus"], bool] = lambda status: not status.ended,
) -> None:
    """`is_meant` picks among a sweep's jobs. One job's refusal does not keep the others from their turn."""
    done: list[JobStatus] = []
    refusals: list[str] = []
    with connect() as client:
        chosen = all_jobs(client, job_ids)
        if any(map(is_sweep, job_ids)):
            chosen = [job for job in chosen if is_meant(job.status())]
        # Last first, or a waiting job would start on the devices that an earlier one has just given up.
        for job in reversed(chosen):
            try:
                done.insert(0, action(job))
            except ConflictError as error:
                refusals.insert(0, str(error))
    if done or not refusals:
        _report(done, job_ids, as_json)
    if refusals:
        raise ConflictError("\n".join(refusals))


def _report(jobs: "list[JobStatus]", asked: list[str], as_json: bool) -> None:
    for job in jobs:
        say(f"Job {job.id} is {job.state}. {job.reason}")
    if as_json:
        print_json(jobs[0] if len(asked) == 1 and not is_sweep(asked[0]) else jobs)
