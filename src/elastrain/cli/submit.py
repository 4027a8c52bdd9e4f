"""`submit` and `run`."""

import contextlib
import functools
import inspect
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain.cli.live import showing_transfers
from elastrain.cli.output import JsonFlag, print_json, say
from elastrain.errors import ElastrainError, InvalidInputError

if TYPE_CHECKING:
    from elastrain.handles import Job
    from elastrain.job_file import Submission
    from elastrain.job_status import JobStatus

OUTPUTS_FOLDER = "elastrain-outputs"

# Each key of a job file is a flag. Their values are checked by the job file's reader.
_FLAGS = {
    "name": ("NAME", "Shown in lists. Default: the script's name."),
    "command": ("LINE", "A line for the shell, in place of a command after --."),
    "workdir": ("DIR", "The folder to upload. Default: this one, or the job file's."),
    "workers": ("N|MIN..MAX", "How many workers. Default: 1."),
    "logical_workers": ("N", "Into how many parts each batch is cut. Default: the most workers."),
    "resize": ("live|restart", "live for Keras's fit, restart for other distributed programs."),
    "seed": ("N", "Default: drawn once, and shown by status."),
    "threads": ("N", "Compute threads for each worker. Default: 1."),
    "exact": ("true|false", "false allows the fastest kernels, and mixed types of device."),
    "gpus": ("N", "Devices for each worker. Default: 1."),
    "gpu_memory": ("SIZE|auto", "Share a device, with this cap, such as 4GiB. Default: whole devices."),
    "gpu_types": ("A,B", "The types of device that will do, such as A100,H100."),
    "cpus": ("N", "CPUs that each worker books. Default: its threads."),
    "memory": ("SIZE", "Host memory that each worker books."),
    "data_workers": ("MIN..MAX", "Processes that make batches on spare CPUs. Default: 0."),
    "requirements": ("FILE", "Packages to install for the job, such as requirements.txt."),
    "priority": ("low|normal|high", "Orders your own jobs. An admin can also give urgent."),
    "time_limit": ("TIME", "Fail after running this long, such as 6h."),
    "retries": ("N", "Starts after the job's own failures. Default: 0."),
    "checkpoint_interval": ("TIME", "Between checkpoints inside fit. Default: 30s."),
    "after": ("ID", "A job that must succeed first. Can be repeated."),
    "env": ("NAME=VALUE", "An environment variable. Can be repeated."),
    "secrets": ("NAME", "Pass on this variable of yours, and show it nowhere. Can be repeated."),
}
_REPEATED = ("after", "env", "secrets")


def _flag(key: str) -> str:
    return "--secret" if key == "secrets" else "--" + key.replace("_", "-")


def _takes_a_job(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a Submission, by a job file, the job's flags and a command."""

    def parameter(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, declaration]
        )

    @functools.wraps(command)
    def with_job(context: typer.Context, files: list[str] | None, **options: Any) -> None:
        flags = {key: options.pop(key) for key in _FLAGS}
        command(_read(files or [], flags, context.obj), **options)

    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        parameter(
            "files",
            list[str] | None,
            typer.Argument(metavar="[JOB.yaml] [-- COMMAND...]", show_default=False),
        ),
    ]
    for key, (metavar, text) in _FLAGS.items():
        option = typer.Option(_flag(key), metavar=metavar, help=text, rich_help_panel="The job")
        parameters.append(parameter(key, list[str] | None if key in _REPEATED else str | None, option))
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]
    with_job.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_job.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_job


def _read(files: list[str], flags: dict[str, Any], command: list[str] | None) -> "Submission":
    import shlex

    from elastrain.job_file import as_values, read_submission

    if len(files) > 1 or (files and files[0].endswith((".py", ".sh"))):
        words = ["python", *files] if files[0].endswith(".py") else files
        raise InvalidInputError(f"Put the command after --, as in `elastrain submit -- {shlex.join(words)}`.")
    if command:
        if flags["command"]:
            raise InvalidInputError("Give the command once: with --command, or after --.")
        is_a_line = len(command) == 1 and " " in command[0] and not Path(command[0][:255]).exists()
        flags["command"] = command[0] if is_a_line else command
    flags = {key: value for key, value in flags.items() if value != []}
    return read_submission(Path(files[0]) if files else None, as_values(flags, _flag))


@_takes_a_job
def submit(
    submission: "Submission",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the checked job. Needs no cluster.")
    ] = False,
    request_id: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A second submit with the same id makes no second job.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B", help="One job for each value. Repeat it for every combination."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Upload the working directory, queue a job, and print its id."""
    if sweep:
        return _submit_sweep(submission, sweep, request_id, dry_run, as_json)
    if dry_run:
        return _print_checked(submission, as_json)
    from elastrain.client import Client

    with Client() as client:
        with showing_transfers(client, "Uploading"):
            job = client._submit(submission, request_id, say)
        return print_json(job.status()) if as_json else print(job.id)


def _submit_sweep(
    submission: "Submission", flags: list[str], request_id: str | None, dry_run: bool, as_json: bool
) -> None:
    import shlex

    from elastrain import sweep
    from elastrain.client import Client

    axes = sweep.read_axes(flags)
    specs = sweep.expand(submission.spec, axes)
    if dry_run:
        for spec in specs:
            say(f"Would run: {spec.shell_command or shlex.join(spec.argv)}")
        return _print_checked(submission, as_json)
    with Client() as client:
        with showing_transfers(client, "Uploading"):
            group = client._submit_sweep(submission, axes, request_id, say)
        jobs = group.jobs()
    say(f"It has jobs {jobs[0].id} to {jobs[-1].id}. `elastrain compare {group.id}` ranks them.")
    return print_json({"id": group.id, "jobs": jobs}) if as_json else print(group.id)


def _print_checked(submission: "Submission", as_json: bool) -> None:
    import yaml

    from elastrain import job_spec
    from elastrain.files.upload import select_upload
    from elastrain.units import count_of, format_size

    upload = select_upload(submission.workdir)
    for sentence in upload.remarks():
        say(sentence)
    say(f"Would upload {count_of(len(upload.listing.files), 'file')}, {format_size(upload.size_bytes)}.")
    checked = job_spec.describe(submission.spec) | {"workdir": str(submission.workdir)}
    if as_json:
        print_json(checked)
    else:
        given = {key: value for key, value in checked.items() if value not in (None, [], {})}
        print(yaml.safe_dump(given, sort_keys=False, allow_unicode=True), end="")


@_takes_a_job
def run(
    submission: "Submission",
    outputs: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"Where the outputs go. Default: under {OUTPUTS_FOLDER}/."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the checked job. Needs no cluster.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the final status, and the log on stderr.")
    ] = False,
) -> None:
    """Submit a job, follow its log, fetch its outputs, and exit with its code.

    With no cluster configured, it starts one on this machine for the duration.
    """
    if dry_run:
        return _print_checked(submission, as_json)
    from elastrain import home
    from elastrain.cli.local import temporary_cluster
    from elastrain.client import Client

    with contextlib.ExitStack() as stack:
        is_temporary = not home.is_configured()
        login = stack.enter_context(temporary_cluster(_room_for(submission))) if is_temporary else ()
        client = stack.enter_context(Client(*login))
        with showing_transfers(client, "Uploading"):
            job = client._submit(submission, None, say)
        try:
            _await_start(job, is_temporary)
            log = sys.stderr.buffer if as_json else sys.stdout.buffer
            for chunk in job.logs(follow=True):
                log.write(chunk)
                log.flush()
        except KeyboardInterrupt:
            if not is_temporary:
                say(f"\nJob {job.id} goes on. `elastrain logs -f {job.id}` follows it, and `cancel` ends it.")
                raise typer.Exit(130) from None
            say("\nStopping the job, since its cluster ends with this command.")
            job.cancel()
        status = job.status()
        with showing_transfers(client, "Fetching the outputs"):
            _fetch_outputs(job, status, outputs)
    if as_json:
        print_json(status)
    say(f"Job {job.id} {status.state}. {status.reason.split(' Its last line:')[0]}")
    if status.weights_sha256 and status.state == "succeeded":
        say(f"Weights: SHA-256 {status.weights_sha256}, from seed {status.seed}.")
    raise typer.Exit(0 if status.state == "succeeded" else status.exit_code or 1)


def _room_for(submission: "Submission") -> list[str]:
    """Flags for `up`, so that the job's minimum fits on a machine without GPUs."""
    import os

    from elastrain import job_spec

    spec, cores = submission.spec, len(os.sched_getaffinity(0))
    slots = max(cores, spec.min_workers * spec.gpus)
    cpus = spec.max_workers * job_spec.cpus_of_worker(spec) + spec.min_data_workers
    return [
        "--fallback-slots",
        str(slots),
        "--cpus",
        str(max(cores + slots, cpus)),
    ]


def _await_start(job: "Job", is_temporary: bool) -> None:
    told = ""
    for waited in itertools.count():
        try:
            job._wait_until(lambda status: status.state != "queued", timeout=1)
            return
        except TimeoutError:
            status = job.status()
        if is_temporary and waited > 2 and status.state == "queued" and not status.standby_workers:
            raise ElastrainError(f"The job cannot run on this machine. {status.reason}")
        if status.state == "queued" and status.reason != told:
            say(f"Job {job.id} is queued. {(told := status.reason)}")


def _fetch_outputs(job: "Job", status: "JobStatus", folder: Path | None) -> None:
    from elastrain.units import count_of

    if folder is None:
        names = (f"job-{status.id}" + (f".{n}" if n > 1 else "") for n in itertools.count(1))
        folder = next(path for name in names if not (path := Path(OUTPUTS_FOLDER, name)).exists())
    try:
        files = job.download_outputs(folder)
    except InvalidInputError as error:  # a temporary cluster is about to take the only copy with it
        say(str(error))
        folder = Path(tempfile.mkdtemp(prefix=f"{OUTPUTS_FOLDER}-"))
        files = job.download_outputs(folder)
    if files:
        say(f"Saved {count_of(len(files), 'output')} in {folder}.")
