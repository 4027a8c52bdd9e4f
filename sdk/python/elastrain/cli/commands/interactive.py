"""`shell`, `notebook` and `attach`."""

import contextlib
import functools
import signal
import sys
from typing import TYPE_CHECKING

import typer

from elastrain import ConflictError, ElastrainError
from elastrain.cli.job_flags import DryRun, print_checked, takes_a_job
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.cli.targets import JobId, connect, one_job

if TYPE_CHECKING:
    from collections.abc import Iterator

    from elastrain import Job, Submission


@functools.partial(takes_a_job, interactive="shell")
def shell(submission: "Submission", dry_run: DryRun = False) -> None:
    """Get a terminal on a device, or run a command there on your pipes. Exits with its code.

    It outlives a dropped connection. Enter and then ~d leaves it running, and `attach` joins it again.
    """
    if dry_run:
        return print_checked(submission, as_json=False)
    with connect() as client:
        with showing_transfers(client, "Uploading"):
            job = client.submit(submission)
        if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
            say(f"This shell is job {job.id}. Enter and then ~d leaves it running.")
        with _cancelled_if_interrupted(job):
            _join(job)


@functools.partial(takes_a_job, interactive="notebook")
def notebook(submission: "Submission", dry_run: DryRun = False, as_json: JsonFlag = False) -> None:
    """Start JupyterLab on a device, and print a link to it. It runs until it is cancelled or idle."""
    if dry_run:
        return print_checked(submission, as_json)
    with connect() as client:
        with showing_transfers(client, "Uploading"):
            job = client.submit(submission)
        with _cancelled_if_interrupted(job):
            _print_link(job, as_json)


def attach(job_id: JobId, as_json: JsonFlag = False) -> None:
    """Join a shell again, or print a new link to a notebook. One that is paused starts again."""
    from elastrain.cli.following import exit_by, on_signals

    with connect() as client, on_signals(exit_by):
        job = one_job(client, job_id)
        if job.status().interactive == "notebook":
            return _print_link(job, as_json)
        _join(job)


def _join(job: "Job") -> None:
    if (code := job.attach()) is None:
        return say(f"\nJob {job.id} goes on. `elastrain attach {job.id}` joins it again.")
    status = job.wait_until(lambda now: now.state != "running")
    if (status.exit_code or 0) != code and not code:  # its files could not be stored, say
        raise ElastrainError(f"Job {job.id} {status.state}. {status.reason}")
    if sys.stderr.isatty():
        say(f"Job {job.id} has ended. `elastrain outputs {job.id} DIR` fetches its files.")
    raise typer.Exit(code)


def _print_link(job: "Job", as_json: bool) -> None:
    url = job.notebook_url()
    say(
        f"The notebook is job {job.id}. Open this link within ten minutes, and give it to nobody. "
        f"`elastrain attach {job.id}` prints another, and `elastrain cancel {job.id}` ends the notebook."
    )
    return print_json({"id": job.id, "url": url}) if as_json else print(url)


class _Signal(BaseException):
    pass


@contextlib.contextmanager
def _cancelled_if_interrupted(job: "Job") -> "Iterator[None]":
    """Ctrl-C in the queue, or on pipes, means the job. A terminal that hangs up leaves a shell running."""
    from elastrain.cli.following import exit_by, on_signals

    def interrupt(number: int) -> None:
        raise _Signal(number)

    try:
        with on_signals(interrupt):
            yield
    except (_Signal, BrokenPipeError) as ending:
        number = ending.args[0] if isinstance(ending, _Signal) else signal.SIGPIPE
        if number in (signal.SIGINT, signal.SIGPIPE) or not job.status().started_at:
            with contextlib.suppress(ConflictError):
                job.cancel(wait=False)
                say(f"Job {job.id} is cancelled.")
        else:
            say(f"\nJob {job.id} goes on. `elastrain attach {job.id}` joins it again.")
        exit_by(number)
