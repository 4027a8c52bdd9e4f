"""How `submit` and `run` take a job: a job file, a flag for each of its keys, and a command."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain import InvalidInputError
from elastrain.cli.output import plain, print_json, say

if TYPE_CHECKING:
    from elastrain import Submission

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the checked job. Needs no cluster.")]

# Each key of a job file is a flag. Their values are checked by the job file's reader.
_FLAGS = {
    "name": ("NAME", "Shown in lists. Default: the script's name."),
    "command": ("LINE", "A line for the shell, in place of a command after --."),
    "workdir": ("DIR", "The folder to upload. Default: this one, or the job file's."),
    "workers": ("N|MIN..MAX", "How many workers. Default: 1."),
    "logical_workers": ("N", "Into how many parts each batch is cut. Default: the most workers."),
    "resize": ("live|restart", "live for a script for one device, restart for one that uses DDP."),
    "seed": ("N", "Default: drawn for each job, and shown by status."),
    "threads": ("N", "Compute threads for each worker. Default: 1."),
    "exact": ("true|false", "false allows the fastest kernels, and mixed types of device."),
    "gpus": ("N", "Devices for each worker. Default: 1."),
    "gpu_memory": ("SIZE|auto", "Share a device, with this cap, such as 4GiB. Default: whole devices."),
    "gpu_types": ("A,B", "The types of device that will do, such as A100,H100."),
    "cpus": ("N", "The most CPUs that each worker may use. Default: it books its threads."),
    "memory": ("SIZE", "The most host memory that each worker may use."),
    "data_workers": ("MIN..MAX", "Processes that make batches on spare CPUs. Default: 0."),
    "requirements": ("FILE", "Packages to install for the job, such as requirements.txt."),
    "python": ("PATH|active", "A venv, a conda env or its python, on every node. Default: the node's."),
    "image": ("IMAGE", "Run in a container of this image, such as pytorch/pytorch:2.11.0."),
    "mounts": ("PATH[:rw]", "A folder of the node that its admin allows. Can be repeated."),
    "priority": ("low|normal|high", "Orders your own jobs. An admin can also give urgent."),
    "time_limit": ("TIME", "Fail after running this long, such as 6h."),
    "retries": ("N", "How often it may start again from the top. Default: 0."),
    "resumable": ("", "The program resumes from its own files, so it may be stopped and moved."),
    "allow_cloud": ("", "The job, with its files and secrets, may run on a leased VM."),
    "checkpoint_interval": ("TIME", "Between checkpoints in training. Default: 30s."),
    "after": ("JOB", "A job or a sweep that must succeed first. Can be repeated."),
    "inputs": (
        "NAME=SOURCE",
        "Another job's outputs as ./NAME: job:41/PATH, best:SWEEP or all:SWEEP. Can be repeated.",
    ),
    "tags": ("TAG", "A word to find it by. Can be repeated."),
    "env": ("NAME=VALUE", "An environment variable. Can be repeated."),
    "secrets": ("NAME", "Pass on this variable of yours, and show it nowhere. Can be repeated."),
}
_REPEATED = ("after", "env", "secrets", "inputs", "tags", "mounts")
_SWITCHES = ("resumable", "allow_cloud")


def _flag(key: str) -> str:
    return "--" + (key.removesuffix("s") if key in _REPEATED else key.replace("_", "-"))


def takes_a_job(command: Callable[..., None], interactive: str = "") -> Callable[..., None]:
    """Replace the command's first parameter, a Submission, by a job file, the job's flags and a command."""
    declaration = typer.Argument(metavar="[JOB.yaml] [-- COMMAND...]", show_default=False)

    def first_argument(
        flags: dict[str, Any], words: list[str] | None, options: dict[str, Any]
    ) -> "Submission":
        return _read(options.pop("files") or [], flags, words, interactive)

    return _with_job_flags(command, first_argument, [_parameter("files", list[str] | None, declaration)])


def takes_changes_to_a_job(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise, but the first parameter gets only the keys that were given."""
    return _with_job_flags(command, lambda flags, words, options: _given(flags, words), [])


def _parameter(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, declaration]
    )


def _with_job_flags(
    command: Callable[..., None],
    first_argument: Callable[[dict[str, Any], list[str] | None, dict[str, Any]], object],
    arguments: list[inspect.Parameter],
) -> Callable[..., None]:
    @functools.wraps(command)
    def with_job(context: typer.Context, **options: Any) -> None:
        first = first_argument({key: options.pop(key) for key in _FLAGS}, context.obj, options)
        command(first, **options)

    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *arguments,
    ]
    for key, (metavar, text) in _FLAGS.items():
        kind = list[str] | None if key in _REPEATED else bool | None if key in _SWITCHES else str | None
        names = _flag(key) + (f"/--no{_flag(key)[1:]}" if key in _SWITCHES else "")
        option = typer.Option(names, metavar=metavar or None, help=text, rich_help_panel="The job")
        parameters.append(_parameter(key, kind, option))
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]
    with_job.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_job.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_job


def _read(files: list[str], flags: dict[str, Any], command: list[str] | None, kind: str) -> "Submission":
    import shlex

    from elastrain import Submission

    if files[-1:] in (["true"], ["false"]) and any(flags[key] for key in _SWITCHES):
        raise InvalidInputError("--resumable and --allow-cloud take no value. Each has a --no- form.")
    if len(files) > 1 or (files and files[0].endswith((".py", ".sh"))):
        words = ["python", *files] if files[0].endswith(".py") else files
        verb = "shell" if kind else "submit"
        raise InvalidInputError(f"Put the command after --, as in `elastrain {verb} -- {shlex.join(words)}`.")
    return Submission.read(files[0] if files else None, _given(flags, command), _flag, interactive=kind)


def _given(flags: dict[str, Any], command: list[str] | None) -> dict[str, Any]:
    if command:
        if flags["command"]:
            raise InvalidInputError("Give the command once: with --command, or after --.")
        is_a_line = len(command) == 1 and " " in command[0] and not Path(command[0][:255]).exists()
        flags["command"] = command[0] if is_a_line else command
    return {key: value for key, value in flags.items() if value not in (None, [])}


def print_checked(submission: "Submission", as_json: bool) -> None:
    import yaml

    from elastrain.base.units import count_of, format_size

    upload = submission.upload()
    for sentence in upload.remarks():
        say(sentence)
    say(f"Would upload {count_of(upload.file_count, 'file')}, {format_size(upload.size_bytes)}.")
    checked = submission.describe()
    if as_json:
        print_json(checked)
    else:
        given = {key: value for key, value in checked.items() if value not in (None, [], {})}
        if submission.spec.logical_workers_defaulted:  # to write it down would make it the user's choice
            del given["logical_workers"]
        if not submission.spec.cpus:  # and this would become a limit
            del given["cpus"]
        text = yaml.safe_dump(given, sort_keys=False, allow_unicode=True)
        print(text if plain(text) == text else yaml.safe_dump(given, sort_keys=False), end="")
