"""Job files, flags and SDK arguments. All three are read as text, by the same rules."""

import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.duration_pb2 import Duration

from elastrain.base import interactive, job_spec
from elastrain.base.errors import InvalidInputError
from elastrain.base.mounts import parse_mount
from elastrain.base.readers.yaml_file import MAX_DEPTH, Value, read_yaml
from elastrain.base.units import parse_duration, parse_range, parse_size
from elastrain.v1.job_pb2 import JobSpec

if TYPE_CHECKING:
    from elastrain.sdk.files.upload import Upload

T = TypeVar("T")

KEYS = (
    "name", "command", "workdir", "requirements", "env", "workers", "logical_workers", "resize", "seed",
    "threads", "exact", "gpus", "gpu_memory", "gpu_types", "data_workers", "priority", "time_limit",
    "retries", "after", "checkpoint_interval", "cpus", "memory", "secrets", "resumable", "allow_cloud",
    "python", "inputs", "tags",
    "image", "mounts",
)  # fmt: skip

_REPLACED = {
    "command": ("shell_command", "argv", "parameters"),
    "gpu_memory": ("gpu_memory_bytes", "auto_gpu_memory"),
    "logical_workers": ("logical_workers_defaulted",),
    "gpu_types": ("gpu_types",),
    "tags": ("tags",),
    "mounts": ("mounts",),
}
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_RESIZE_MODES = {"live": JobSpec.RESIZE_MODE_LIVE, "restart": JobSpec.RESIZE_MODE_RESTART}


@dataclass(frozen=True)
class Submission:
    """A job that has been checked, and can be given to `Client.submit`. Making one needs no cluster."""

    spec: JobSpec
    workdir: Path

    @staticmethod
    def read(
        job_file: str | os.PathLike[str] | None = None,
        keys: Mapping[str, object] | None = None,
        name_of: Callable[[str], str] = str,
        *,
        interactive: str = "",
    ) -> "Submission":
        """`keys` override the job file's. An error calls each of them by `name_of` it.

        `interactive` makes it a `shell` or a `notebook`, which takes a job file's setting but not its work.
        """
        overrides = as_values(keys or {}, name_of)
        return read_submission(Path(job_file) if job_file else None, overrides, interactive)

    def describe(self) -> dict[str, object]:
        """Under the job file's keys, with the defaults filled in."""
        return job_spec.describe(self.spec) | {"workdir": str(self.workdir)}

    def upload(self) -> "Upload":
        """The files that a submit would send."""
        from elastrain.sdk.files.upload import select_upload

        return select_upload(self.workdir)


def read_submission(job_file: Path | None, overrides: Mapping[str, Value], kind: str = "") -> Submission:
    """The job that a file describes, with `overrides` on top. A file's `workdir` is relative to the file."""
    from_file = read_yaml(job_file).mapping(KEYS) if job_file else {}
    values = {key: value for key, value in from_file.items() if value.content not in ("", "null", "~")}
    for key in {"env", "inputs"} & values.keys() & overrides.keys():
        overrides = {**overrides, key: Value(_env(values[key]) | _env(overrides[key]), values[key].place)}
    if "secrets" in values and "secrets" in overrides:
        both = Value([*values["secrets"].items(), *overrides["secrets"].items()], overrides["secrets"].place)
        overrides = {**overrides, "secrets": both}
    if kind and "seed" in overrides:
        raise overrides["seed"].error(f"it does not go with a {kind}, whose programs are not seeded.")
    if kind:
        values = {key: value for key, value in values.items() if key not in interactive.KEYS_OF_A_SCRIPT}
    values.update(overrides)

    spec = JobSpec()
    if kind:
        spec.interactive = _choice(Value(kind, "interactive"), interactive.KINDS)
    for key, value in values.items():
        try:
            _set(spec, key, value)
        except UnicodeError:
            raise value.error("it holds bytes that are not UTF-8.") from None
    try:
        spec = job_spec.complete_new(spec)
    except job_spec.SpecError as error:
        missing_from = f"{job_file}: {error.key}" if job_file else ""
        raise error.at(values[error.key].place if error.key in values else missing_from) from None

    workdir = job_file.parent if job_file and "workdir" not in overrides else Path()
    if "workdir" in values:
        workdir /= os.path.expanduser(values["workdir"].text())
        if not workdir.is_dir():
            raise values["workdir"].error(f'"{workdir}" is not a folder.')
    return Submission(spec, workdir.resolve())


def change_spec(spec: JobSpec, changes: Mapping[str, Value]) -> Path | None:
    """For a rerun. Variables and inputs are added, and the rest replaced. Returns another workdir, if any."""
    for key, value in changes.items():
        for field in _REPLACED.get(key, ()):
            spec.ClearField(field)  # type: ignore[arg-type]
        try:
            _set(spec, key, value)
        except UnicodeError:
            raise value.error("it holds bytes that are not UTF-8.") from None
    for name in (name for name, value in spec.secrets.items() if not value):  # the cluster gives none back
        spec.secrets[name] = os.getenv(name, "")
        if not spec.secrets[name]:
            raise InvalidInputError(f"The job had the secret {name}. Export it first.")
    try:
        job_spec.complete_new(spec)
    except job_spec.SpecError as error:
        raise error.at(changes[error.key].place if error.key in changes else "") from None
    if "workdir" not in changes:
        return None
    if not (workdir := Path(changes["workdir"].text()).expanduser()).is_dir():
        raise changes["workdir"].error(f'"{workdir}" is not a folder.')
    return workdir.resolve()


def as_values(options: Mapping[str, object], place_of: Callable[[str], str] = str) -> dict[str, Value]:
    """Python values as if they had been typed. None stands for a key that was left out."""
    given = {key: as_value(option, place_of(key)) for key, option in options.items() if option is not None}
    return Value(given, "").mapping(KEYS)


def as_value(option: object, place: str, depth: int = 0) -> Value:
    """Only what has a text of its own: the `repr` of a function must never become a command."""
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"{place}: it nests deeper than the limit of {MAX_DEPTH} levels.")
    match option:
        case Mapping():
            return Value({str(key): as_value(each, place, depth + 1) for key, each in option.items()}, place)
        case list() | tuple():
            return Value([as_value(each, place, depth + 1) for each in option], place)
        case str() | numbers.Number():
            return Value(str(option), place)
        case os.PathLike():
            return Value(os.fsdecode(option), place)
        case timedelta():
            return Value(f"{option.total_seconds():f}s", place)
    hint = " A job runs a command: put the code in a script, and give `python train.py`." * callable(option)
    raise InvalidInputError(f"{place}: expected text or a number, found a {type(option).__name__}.{hint}")


def _interpreter(text: str) -> str:
    """Links are not followed: a venv's python is one, and means that venv only by its own path."""
    if text == "active" and not (text := os.getenv("VIRTUAL_ENV") or os.getenv("CONDA_PREFIX") or ""):
        raise InvalidInputError("`active` needs a venv or a conda env, and this shell has activated none.")
    if "/" not in text and not os.path.isdir(text):
        raise InvalidInputError(f'"{text}" is not a path. Give one, such as /opt/envs/lab, or `active`.')
    path = os.path.abspath(os.path.expanduser(text))
    is_a_program = os.path.basename(path).startswith("python") and not os.path.isdir(path)
    return path if is_a_program else os.path.join(path, "bin", "python")


def _set(spec: JobSpec, key: str, value: Value) -> None:
    match key:
        case "name":
            spec.display_name = value.text()
        case "command" if isinstance(value.content, list):
            spec.argv.extend(word.text() for word in value.content)
        case "command":
            spec.shell_command = value.text()
        case "requirements":
            spec.requirements = value.text()
        case "image":
            spec.image = value.text().strip()
        case "mounts":
            spec.mounts.extend(str(item.parse(parse_mount)) for item in value.items())
        case "python":
            spec.python = value.parse(_interpreter)
        case "env" | "inputs":
            getattr(spec, key).update({name: each.text() for name, each in _env(value).items()})
        case "workers":
            spec.min_workers, spec.max_workers = read_workers(value)
        case "data_workers":
            spec.min_data_workers, spec.max_data_workers = value.parse(parse_range)
        case "logical_workers" | "threads" | "cpus":
            setattr(spec, key, _whole_number(value, 1))
        case "gpus" | "retries":
            setattr(spec, key, _whole_number(value, 0))
        case "seed":
            spec.seed = _whole_number(value, 0, 2**32 - 1)
        case "resize":
            spec.resize_mode = _choice(value, _RESIZE_MODES)
        case "priority":
            spec.priority = _choice(value, job_spec.PRIORITIES)
        case "exact" | "resumable" | "allow_cloud":
            setattr(spec, key, _choice(value, _BOOLEANS))
        case "gpu_memory" if value.text().strip().lower() == "auto":
            spec.auto_gpu_memory = True
        case "gpu_memory":
            spec.gpu_memory_bytes = value.parse(parse_size)
        case "memory":
            spec.memory_bytes = value.parse(parse_size)
        case "gpu_types" | "after" | "tags":
            getattr(spec, key).extend(_words(value))
        case "secrets":
            spec.secrets.update(_secrets(value))
        case "time_limit" | "checkpoint_interval":
            getattr(spec, key).CopyFrom(read_duration(value))


def read_duration(value: Value) -> Duration:
    seconds = value.parse(parse_duration)
    if not 1 <= seconds <= job_spec.MAX_DURATION_SECONDS:
        raise value.error(f'"{value.text()}" is out of range. It must be from 1s to 3650d.')
    duration = Duration()
    duration.FromMilliseconds(round(seconds * 1000))
    return duration


def read_workers(value: Value) -> tuple[int, int]:
    low, high = value.parse(parse_range)
    if low == 0:
        raise value.error("a job needs at least 1 worker. Write, say, 1 or 1..4.")
    return low, high


def _env(value: Value) -> dict[str, Value]:
    """A mapping, or a list of `NAME=value`."""
    if isinstance(value.content, dict):
        return value.content
    env = {}
    for item in value.items():
        name, equals, text = item.text().partition("=")
        if not equals:
            raise item.error(f'"{name}" has no value. Write {name}=VALUE.')
        env[name] = Value(text, item.place)
    return env


def _words(value: Value) -> list[str]:
    words = [word.strip() for item in value.items() for word in item.text().split(",")]
    return [word for word in words if word]


def _secrets(value: Value) -> dict[str, str]:
    """Only names are written down. No message may repeat what could be a value."""
    if isinstance(value.content, dict) or any("=" in item.text() for item in value.items()):
        raise value.error("give only names. Each value is read from the environment variable of that name.")
    for name in _words(value):
        if not os.getenv(name):
            raise value.error(f"{name} is not set in this environment. Export it first.")
    return {name: os.environ[name] for name in _words(value)}


def _whole_number(value: Value, low: int, high: int = 2**31 - 1) -> int:
    text = value.text().strip()
    if not re.fullmatch(r"[0-9]{1,20}", text) or int(text) < low:
        raise value.error(f'"{text}" is not a whole number of {low} or more.')
    if int(text) > high:
        raise value.error(f"{text} is more than the limit of {high}.")
    return int(text)


def _choice(value: Value, choices: Mapping[str, T]) -> T:
    text = value.text().strip()
    if text.lower() not in choices:
        raise value.error(f'"{text}" is not one of {", ".join(choices)}.')
    return choices[text.lower()]
