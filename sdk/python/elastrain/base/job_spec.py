"""A job's defaults and limits. The client and the job manager apply the same ones."""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from elastrain.base import images, input_source, interactive, mounts
from elastrain.base.errors import InvalidInputError
from elastrain.base.units import format_duration, format_excess, format_range, format_size
from elastrain.v1.job_pb2 import JobSpec

MAX_WORKERS = 1024
MAX_NAME_CHARACTERS = 100
MAX_SPEC_BYTES = 128 * 1024
MAX_TAGS = 20
MIN_SECRET_BYTES = 4
MAX_DURATION_SECONDS = 3650 * 86400
DEFAULT_CHECKPOINT_SECONDS = 30
PRIORITIES = {
    "low": JobSpec.PRIORITY_LOW,
    "normal": JobSpec.PRIORITY_NORMAL,
    "high": JobSpec.PRIORITY_HIGH,
    "urgent": JobSpec.PRIORITY_URGENT,
}


class SpecError(Exception):
    """A bad value and its job file key, so that a reader can add the place where it was given."""

    def __init__(self, key: str, problem: str) -> None:
        self.key = key
        self.problem = problem

    def at(self, place: str = "") -> InvalidInputError:
        return InvalidInputError(f"{place or self.key}: {self.problem}")


def complete(given: JobSpec) -> JobSpec:
    """The spec with its defaults, but for the seed, which the job manager draws. Raises SpecError."""
    spec = JobSpec()
    spec.CopyFrom(given)
    interactive.fill_in(spec)
    spec.min_workers = spec.min_workers or 1
    spec.max_workers = spec.max_workers or spec.min_workers
    spec.resize_mode = spec.resize_mode or JobSpec.RESIZE_MODE_LIVE
    if not spec.logical_workers:
        spec.logical_workers, spec.logical_workers_defaulted = spec.max_workers, True
    spec.priority = spec.priority or JobSpec.PRIORITY_NORMAL
    spec.threads = spec.threads or 1
    spec.tags[:] = sorted(set(spec.tags))
    spec.display_name = spec.display_name or _default_name(spec)
    if not spec.HasField("checkpoint_interval"):
        spec.checkpoint_interval.seconds = DEFAULT_CHECKPOINT_SECONDS
    if not spec.HasField("exact"):
        spec.exact = True
    if not spec.HasField("gpus"):
        spec.gpus = 1
    for key, problem in _problems(spec):
        raise SpecError(key, problem)
    return spec


def complete_new(given: JobSpec) -> JobSpec:
    """With the checks for a submit alone: a stored job's secrets are encrypted, and its files were sent."""
    if given.ByteSize() > MAX_SPEC_BYTES:
        key = "env" if given.env or given.secrets else "command"
        raise SpecError(key, f"the job's settings take {format_excess(given.ByteSize(), MAX_SPEC_BYTES)}.")
    for name, value in given.secrets.items():
        if max(len(line.strip()) for line in value.encode().split(b"\n")) < MIN_SECRET_BYTES:
            problem = f"is too short to be masked in logs. It needs {MIN_SECRET_BYTES} bytes in one line."
            raise SpecError("secrets", f"{name} {problem if value else 'has no value.'}")
    if given.requirements.lower().endswith((".yml", ".yaml")):
        problem = "is a conda file. List its pip packages in a requirements.txt."
        raise SpecError("requirements", f"{given.requirements} {problem}")
    return complete(given)


def is_live(spec: JobSpec) -> bool:
    return spec.resize_mode == JobSpec.RESIZE_MODE_LIVE


def command_line(spec: JobSpec) -> list[str]:
    """What a worker runs."""
    from elastrain.base import shell_line

    if spec.python and spec.argv and spec.argv[0] in ("python", "python3"):
        return [spec.python, *spec.argv[1:]]
    return list(spec.argv) or shell_line.strict_argv(spec.shell_command)


def cpus_of_worker(spec: JobSpec) -> int:
    return spec.cpus or spec.threads or 1


@functools.lru_cache(maxsize=4096)
def names_type(names: tuple[str, ...], device_type: str) -> bool:
    """So "A10" names an "NVIDIA A10", but not an "NVIDIA A100-SXM4-80GB"."""
    return any(
        re.search(rf"(?<![a-z0-9]){re.escape(name.lower())}(?![a-z0-9])", device_type.lower())
        for name in names
    )


def describe(spec: JobSpec) -> dict[str, object]:
    """A complete spec under the job file's keys."""
    fixed_memory = format_size(spec.gpu_memory_bytes) if spec.gpu_memory_bytes else None
    limit = spec.time_limit.ToMilliseconds() / 1000
    return {
        "name": spec.display_name,
        "command": spec.shell_command or list(spec.argv),
        "requirements": spec.requirements or None,
        "python": spec.python or None,
        "image": spec.image or None,
        "mounts": list(spec.mounts),
        "env": dict(sorted(spec.env.items())),
        "secrets": sorted(spec.secrets),
        "workers": format_range(spec.min_workers, spec.max_workers),
        "logical_workers": spec.logical_workers,
        "resize": JobSpec.ResizeMode.Name(spec.resize_mode).removeprefix("RESIZE_MODE_").lower(),
        "seed": spec.seed if spec.HasField("seed") else None,
        "threads": spec.threads,
        "cpus": cpus_of_worker(spec),
        "memory": format_size(spec.memory_bytes) if spec.memory_bytes else None,
        "exact": spec.exact,
        "gpus": spec.gpus,
        "gpu_memory": "auto" if spec.auto_gpu_memory else fixed_memory,
        "gpu_types": list(spec.gpu_types),
        "data_workers": format_range(spec.min_data_workers, spec.max_data_workers),
        "priority": JobSpec.Priority.Name(spec.priority).removeprefix("PRIORITY_").lower(),
        "time_limit": format_duration(limit) if limit else None,
        "retries": spec.retries,
        "resumable": spec.resumable,
        "allow_cloud": spec.allow_cloud,
        "after": list(spec.after),
        "inputs": dict(sorted(spec.inputs.items())),
        "tags": list(spec.tags),
        "checkpoint_interval": format_duration(spec.checkpoint_interval.ToMilliseconds() / 1000),
    }


def _default_name(spec: JobSpec) -> str:
    """The script's name, or else the program's. Other users see it, so it takes no argument's text."""
    try:
        words = list(spec.argv) or shlex.split(spec.shell_command)
    except ValueError:
        words = []
    names = [PurePosixPath(word).name for word in words if "=" not in word]
    scripts = [name.removesuffix(".py") for name in names[:3] if name.endswith(".py")]
    name = next(iter(scripts + names), "")
    return name if re.fullmatch(r"[\w.-]{1,40}", name) else "job"


def problem_with_tags(tags: Sequence[str]) -> str:
    if len(tags) > MAX_TAGS:
        return f"a job can have up to {MAX_TAGS}."
    for tag in (tag for tag in tags if not re.fullmatch(r"\w[\w.:=/+-]{0,62}", tag)):
        return f'"{tag[:80]}" cannot be a tag. Use up to 63 letters, digits and _ . : = / + -'
    return ""


def _problems_of_provenance(spec: JobSpec) -> Iterator[tuple[str, str]]:
    if problem := problem_with_tags(spec.tags):
        yield "tags", problem
    if len(spec.inputs) > input_source.MAX_INPUTS:
        yield "inputs", f"a job can have up to {input_source.MAX_INPUTS}."
    for name, text in spec.inputs.items():
        try:
            input_source.check_name(name)
            input_source.parse_source(text)
        except InvalidInputError as error:
            yield "inputs", str(error)
    if not re.fullmatch(r"[0-9a-f]{0,64}", spec.git.commit) or len(spec.git.branch) > 255:
        yield "git", "give a commit in hex, and a branch of up to 255 characters."


def _problems_of_containers(spec: JobSpec) -> Iterator[tuple[str, str]]:
    if problem := mounts.problem_with_mounts(spec.mounts):
        yield "mounts", problem
    if not spec.image:
        return
    if not images.is_valid(spec.image):
        yield "image", f"{spec.image[:80]!a} is not an image's name, such as pytorch/pytorch:2.11.0."
    if spec.requirements:
        yield "image", "it has its own packages, so leave out requirements."
    for key, names in [("env", spec.env), ("secrets", spec.secrets)]:
        for name in (name for name in names if not (name.isascii() and name.isidentifier())):
            yield key, f"{name[:80]!a} cannot be set in an image. Use letters, digits and _."


def _problems(spec: JobSpec) -> Iterator[tuple[str, str]]:
    yield from _problems_of_containers(spec)
    yield from _problems_of_provenance(spec)
    yield from interactive.problems(spec)
    if bool(spec.shell_command.strip()) == bool(spec.argv and spec.argv[0]):
        yield "command", "give one command, as in `elastrain submit -- python train.py`."
    if any("\0" in word for word in [spec.shell_command, *spec.argv]):
        yield "command", "it holds a NUL character."
    if len(spec.display_name) > MAX_NAME_CHARACTERS or re.search(r"[\x00-\x1f\x7f-\x9f]", spec.display_name):
        yield "name", f"use one line of at most {MAX_NAME_CHARACTERS} characters."
    for key, least, most in [
        ("workers", spec.min_workers, spec.max_workers),
        ("data_workers", spec.min_data_workers, spec.max_data_workers),
    ]:
        if least > most:
            yield key, f"the least, {least}, is more than the most, {most}."
    for key, value, low, high in [
        ("workers", spec.min_workers, 1, MAX_WORKERS),
        ("workers", spec.max_workers, 1, MAX_WORKERS),
        ("logical_workers", spec.logical_workers, 1, MAX_WORKERS),
        ("threads", spec.threads, 1, 1024),
        ("cpus", spec.cpus, 0, 4096),
        ("memory", spec.memory_bytes, 0, 2**50),
        ("gpus", spec.gpus, 0, 64),
        ("gpu_memory", spec.gpu_memory_bytes, 0, 2**50),
        ("data_workers", spec.min_data_workers, 0, MAX_WORKERS),
        ("data_workers", spec.max_data_workers, 0, MAX_WORKERS),
        ("time_limit", spec.time_limit.seconds, 0, MAX_DURATION_SECONDS),
        ("checkpoint_interval", spec.checkpoint_interval.seconds, 1, MAX_DURATION_SECONDS),
        ("retries", spec.retries, 0, 100),
    ]:
        if not low <= value <= high:
            yield key, f"{value} is out of range. It must be from {low} to {high}."
    if spec.resize_mode not in JobSpec.ResizeMode.values() or spec.priority not in JobSpec.Priority.values():
        yield "resize or priority", "this version of Elastrain does not know the value."
    if is_live(spec) and spec.max_workers > spec.logical_workers:
        parts = spec.logical_workers
        yield "workers", f"{spec.max_workers} is more than the job can use, since logical_workers is {parts}."
    if spec.gpus == 0 and (spec.gpu_types or spec.gpu_memory_bytes or spec.auto_gpu_memory):
        yield "gpus", "0 does not go with gpu_types or gpu_memory."
    if spec.min_data_workers and not is_live(spec):
        yield "data_workers", "they serve elastic training, and so need `resize: live`."
    for key, variables in [("env", spec.env), ("secrets", spec.secrets)]:
        for name, text in variables.items():
            if not name or "=" in name or "\0" in name + text:
                yield (
                    key,
                    f'"{name}" cannot be set: a name is not empty and has no "=", and neither holds NUL.',
                )
    for name in sorted(set(spec.secrets) & set(spec.env)):
        yield "secrets", f"{name} is in env too, where `status` would show it."
    if spec.python and (not spec.python.startswith("/") or {"\0", ":"} & set(spec.python)):
        yield "python", "give an absolute path, without a colon."
    if spec.python and spec.requirements:
        yield "python", "it has its own packages, so leave out requirements."
    requirements = PurePosixPath(spec.requirements)
    if requirements.is_absolute() or ".." in requirements.parts or "\0" in spec.requirements:
        yield "requirements", "name a file inside the working directory, as in requirements.txt."
