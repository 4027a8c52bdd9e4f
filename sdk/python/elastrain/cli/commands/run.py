"""`run`."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain import ConflictError, ElastrainError, InvalidInputError, UnavailableError
from elastrain.base import full_install
from elastrain.base.units import count_of
from elastrain.cli.job_flags import DryRun, print_checked, takes_a_job
from elastrain.cli.live import showing_transfers
from elastrain.cli.output import print_json, say
from elastrain.cli.quota import warn_of_budget
from elastrain.cli.targets import connect

if TYPE_CHECKING:
    from elastrain import Client, Job, JobStatus, Submission
    from elastrain.cli.following import Follower, Interruption

OUTPUTS_FOLDER = "elastrain-outputs"
CHECKPOINT_FOLDER = "elastrain-checkpoint"


@takes_a_job
def run(
    submission: "Submission",
    outputs: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"Where the outputs go. Default: under {OUTPUTS_FOLDER}/."),
    ] = None,
    dry_run: DryRun = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the final status, and the log on stderr.")
    ] = False,
) -> None:
    """Submit a job, follow its log, fetch its outputs, and exit with its code.

    With no cluster configured, it starts one on this machine for the duration. Ctrl-C then stops the job, and
    its outputs and its checkpoint are saved.
    """
    if dry_run:
        return print_checked(submission, as_json)
    from elastrain.base import home
    from elastrain.cli.following import exit_by, on_signals

    log_descriptor = (sys.stderr if as_json else sys.stdout).fileno()
    with on_signals(exit_by):
        run_it = _run_on_the_cluster if home.is_configured() else _run_here
        status, interruption = run_it(submission, outputs, log_descriptor)
    if as_json:
        print_json(status)
    say(f"Job {status.id} {status.state}. {status.reason.split(' Its last line:')[0]}")
    if status.weights_sha256 and status.state == "succeeded":
        say(f"Weights: SHA-256 {status.weights_sha256}, from seed {status.seed}.")
    if status.state == "succeeded":
        raise typer.Exit(0)
    raise typer.Exit(interruption.exit_code if interruption else status.exit_code or 1)


def _run_on_the_cluster(
    submission: "Submission", folder: Path | None, log_descriptor: int
) -> "tuple[JobStatus, None]":
    from elastrain.cli.following import on_signals

    with connect() as client:
        job, follower = _start(client, submission, log_descriptor, is_alone=False)
        with on_signals(follower.interrupt):
            ending = follower.follow()
        if isinstance(ending, Exception):
            raise ending
        if ending:
            say(
                f"\nJob {job.id} goes on. `elastrain logs -f {job.id}` follows it, `outputs` fetches its "
                "files, and `cancel` ends it."
            )
            raise typer.Exit(ending.exit_code)
        _save(client, job, folder, with_checkpoint=False)
        return job.status(), None


def _run_here(
    submission: "Submission", folder: Path | None, log_descriptor: int
) -> "tuple[JobStatus, Interruption | None]":
    """The cluster ends with the command, so every way out goes through saving the job's files."""
    from elastrain.cli.following import on_signals

    cluster_for = full_install.require(
        "cluster_for_one_job", "With no cluster configured, `run`", "use `elastrain login`"
    )

    def stop_and_save(client: "Client") -> "JobStatus":
        its_job = client.job(job.id)
        if not its_job.status().ended:
            say("\nStopping the job and saving its files, since its cluster ends with this command.")
            with contextlib.suppress(ConflictError):
                its_job.pause()  # where the job can save a checkpoint, this makes it do so
            with contextlib.suppress(ConflictError):
                its_job.cancel()
        follower.print_last_words()
        _save(client, its_job, folder, with_checkpoint=True)
        return its_job.status()

    with contextlib.ExitStack() as signals, cluster_for(submission.spec) as cluster:
        with cluster.client() as client:
            job, follower = _start(client, submission, log_descriptor, is_alone=True)
            signals.enter_context(on_signals(follower.interrupt))  # later ones cannot cut the saving short
            cluster.mark_unsaved()
            ending = follower.follow()
            try:
                status = stop_and_save(client)
            except UnavailableError:  # Slurm and systemd send their signal to the cluster's process too
                cluster.restart()
                with cluster.client() as again:
                    status = stop_and_save(again)
        cluster.mark_saved()
    if isinstance(ending, Exception):
        raise ending
    return status, ending


def _start(
    client: "Client", submission: "Submission", log_descriptor: int, *, is_alone: bool
) -> "tuple[Job, Follower]":
    from elastrain.cli.following import Follower

    with showing_transfers(client, "Uploading"):
        job = client.submit(submission)
    warn_of_budget(client)
    return job, Follower(job, log_descriptor, is_alone=is_alone)


def _save(client: "Client", job: "Job", folder: Path | None, *, with_checkpoint: bool) -> None:
    def save_in(folder: Path) -> None:
        if files := job.download_outputs(folder):
            say(f"Saved {count_of(len(files), 'output')} in {folder}.")
        if with_checkpoint and job.download_checkpoint(folder / CHECKPOINT_FOLDER):
            say(f"Saved its checkpoint in {folder / CHECKPOINT_FOLDER}.")

    names = (f"job-{job.id}" + (f".{n}" if n > 1 else "") for n in itertools.count(1))
    with showing_transfers(client, "Fetching the outputs"):
        try:
            save_in(
                folder or next(path for name in names if not (path := Path(OUTPUTS_FOLDER, name)).exists())
            )
        except (InvalidInputError, ConflictError, OSError) as error:
            say(str(error).removesuffix(" Name another folder, or give --overwrite."))
            try:
                save_in(Path(tempfile.mkdtemp(prefix=f"{OUTPUTS_FOLDER}-")))
            except InvalidInputError as second:
                raise ElastrainError(str(second)) from None
