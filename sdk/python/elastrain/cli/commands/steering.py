"""Commands that steer jobs, or wait for them."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ConflictError, ElastrainError, InvalidInputError
from elastrain.base.units import count_of, parse_duration
from elastrain.cli.job_text import state_of
from elastrain.cli.live import progress_bar
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.targets import JobId, JobIds, OptionalJobIds, all_jobs, connect, is_sweep, one_job

if TYPE_CHECKING:
    from elastrain import Job, JobStatus, Sweep

NoWait = Annotated[bool, typer.Option("--no-wait", help="Return before its processes are gone.")]


def wait(
    job_ids: JobIds,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after, say, 10m.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait for jobs to end. Exits with 0 only if all of them succeeded. Of a search, one trial has to."""
    deadline = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    ended: list[JobStatus] = []
    with connect() as client, progress_bar() as update:
        awaited = all_jobs(client, job_ids)
        searches = [text for text in job_ids if is_sweep(text) and client.sweep(text).search()]
        for sweep_id in searches:
            _await_search(client.sweep(sweep_id), deadline, update)
        awaited = all_jobs(client, job_ids) if searches else awaited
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
        others = [each for each in ended if each.sweep not in searches]
        went_well = [each.state == "succeeded" or each.stopped_early for each in others]
        went_well += [_tell_result(client.sweep(sweep_id)) for sweep_id in searches]
    for each in others:
        say(f"Job {each.id} {state_of(each)}. {each.reason}")
    if as_json:
        print_json(ended)
    raise typer.Exit(0 if all(went_well) else 1)


def _await_search(
    sweep: "Sweep", deadline: float, update: Callable[[str, float, float | None], None]
) -> None:
    while True:
        left = deadline - time.monotonic()
        try:
            sweep.wait(min(left, 2) if sys.stderr.isatty() else left)
            return
        except TimeoutError as error:
            if time.monotonic() >= deadline:
                raise ElastrainError(str(error)) from None
            if search := sweep.search():
                update(f"{sweep.id} makes its trials", search.made_trials, search.trials)


def _tell_result(sweep: "Sweep") -> bool:
    """True if the search ran to its end, and a trial succeeded with a value that can be ranked."""
    search, ranking = sweep.search(), sweep.ranking()
    counts = Counter(map(state_of, ranking.jobs))
    census = ", ".join(f"{count} {state}" for state, count in counts.items())
    say(f"{sweep.id} has ended: {census}. {(search and search.reason) or ranking.summary}")
    for job in [job for job in ranking.jobs if job.state == "failed"][:1]:
        say(f"Job {job.id} failed. {job.reason}")
    has_a_winner = ranking.best is not None or (counts["succeeded"] > 0 and not (search and search.metric))
    return has_a_winner and not (search and search.reason)


def cancel(
    job_ids: OptionalJobIds = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="All of this user's jobs. Another's need an admin.")
    ] = None,
    no_wait: NoWait = False,
    as_json: JsonFlag = False,
) -> None:
    """End jobs and all of their processes. A search makes no more trials."""
    if bool(job_ids) == bool(user):
        raise InvalidInputError("Give either some jobs, or --user NAME.")
    texts = job_ids or []
    with connect() as client:
        all_jobs(client, texts)  # a typo fails before anything is done
        targets = [client.sweep(text) if is_sweep(text) else client.job(text) for text in texts]
        for target in targets:
            target.cancel(wait=False)
        chosen = client.cancel_jobs_of(user) if user else all_jobs(client, [each.id for each in targets])
        if not chosen:
            say(f"{user} has no job that has not ended.")
        _report([job.status() if no_wait else job.wait() for job in chosen], texts, as_json)


def pause(
    job_ids: JobIds,
    force: Annotated[
        bool, typer.Option("--force", help="Stop them at once, even if that loses their work.")
    ] = False,
    no_wait: NoWait = False,
    as_json: JsonFlag = False,
) -> None:
    """Free jobs' devices until they are resumed. A job saves a checkpoint, or else is frozen in place."""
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


def tag(
    job_id: JobId,
    tags: Annotated[list[str], typer.Argument(metavar="TAG...", show_default=False)],
    remove: Annotated[bool, typer.Option("--remove", help="Take them away.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Tag a job, or each job that a sweep has now. It works after their end too."""
    with connect() as client:
        jobs = [job.tag(remove=tags) if remove else job.tag(*tags) for job in all_jobs(client, [job_id])]
    for job in jobs:
        say(f"Job {job.id} has {', '.join(job.tags) or 'no tags'}.")
    if as_json:
        print_json(jobs if is_sweep(job_id) else jobs[0])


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
        say(f"Job {job.id} is {state_of(job)}. {job.reason}")
    if as_json:
        print_json(jobs[0] if len(asked) == 1 and not is_sweep(asked[0]) else jobs)
