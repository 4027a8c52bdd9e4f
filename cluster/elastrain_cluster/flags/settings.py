"""The flags that `up` and `serve job-manager` share."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastrain import InvalidInputError
from elastrain.base.units import parse_size
from elastrain_cluster.flags.groups import Command, with_group
from elastrain_cluster.flags.values import seconds

if TYPE_CHECKING:
    from elastrain_job_manager.settings import Settings


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdecimal() and len(text) < 12 and low <= int(text) <= high):
            raise InvalidInputError(f'"{text}" is not a whole number from {low} to {high}.')
        return int(text)

    return parse


def _web_address(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise InvalidInputError("it must start with http:// or https://.")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", text):
        raise InvalidInputError("give a host of its own with no path, as in https://notebooks.example.org.")
    return text.removesuffix("/")


def _time_or_never(text: str) -> float:
    return 0.0 if text.strip().lower() == "never" else seconds(text)


def _time_or_forever(text: str) -> float:
    return 0.0 if text.strip().lower() == "forever" else seconds(text)


# Each flag: its field of Settings, its parser, its placeholder and its help.
_FLAGS: dict[str, tuple[str, Callable[[str], Any], str, str]] = {
    "node_timeout": ("node_timeout_seconds", seconds, "TIME", "Give up a silent node. Default: 30s."),
    "idle_after": (
        "idle_seconds",
        seconds,
        "TIME",
        "Flag a job that leaves its devices unused. Default: 30m.",
    ),
    "database": ("database_url", str, "URL", "postgresql://... Default: SQLite."),
    "dashboard_port": ("dashboard_port", _whole_number(0, 65535), "P", "Default: four above the API's."),
    "notebook_port": ("notebook_port", _whole_number(0, 65535), "P", "Default: six above the API's."),
    "notebook_url": ("notebook_url", _origin, "URL", "Where browsers reach that port, behind a proxy."),
    "pause_idle_after": (
        "pause_idle_seconds",
        _time_or_never,
        "TIME|never",
        "Pause a shell or a notebook that is idle for this long. Default: 1h.",
    ),
    "webhook": ("webhook_url", _web_address, "URL", "Gets a POST for each event."),
    "keep_files": (
        "keep_files_seconds",
        _time_or_forever,
        "TIME|forever",
        "Delete a job's files this long after its end. Default: forever.",
    ),
    "log_limit": (
        "log_limit_bytes",
        parse_size,
        "SIZE",
        "Drop the middle of a longer log. Default: keep it all.",
    ),
    "jobs_per_user": ("jobs_per_user", _whole_number(1, 10**9), "N", "Not yet ended. Default: 10000."),
    "storage_per_user": ("storage_per_user_bytes", parse_size, "SIZE", "Default: 1TiB."),
    "calls_per_second": ("calls_per_second", _whole_number(1, 10**9), "N", "For each user. Default: 100."),
}


def takes_settings(command: Command) -> Command:
    """Replace the command's parameter `given`, a mapping from flag to text, by the flags above."""
    keyword, flags = inspect.Parameter.KEYWORD_ONLY, []
    for flag, (_, _, metavar, text) in _FLAGS.items():
        option = typer.Option(
            metavar=metavar, help=text, envvar=variable_of(flag), rich_help_panel="Job manager"
        )
        flags.append(inspect.Parameter(flag, keyword, default=None, annotation=Annotated[str | None, option]))
    return with_group(command, "given", flags, lambda **texts: {f: text for f, text in texts.items() if text})


def variable_of(flag: str) -> str:
    return f"ELASTRAIN_{flag.upper()}{'_URL' if flag in ('database', 'webhook') else ''}"


def read_settings(given: Mapping[str, str]) -> "Settings":
    from elastrain.base.readers.yaml_file import Value
    from elastrain_job_manager.settings import Settings

    values = {flag: Value(text, "--" + flag.replace("_", "-")) for flag, text in given.items()}
    return Settings(**{_FLAGS[flag][0]: value.parse(_FLAGS[flag][1]) for flag, value in values.items()})
