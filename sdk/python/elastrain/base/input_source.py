"""Where a job's input comes from, as in `job:41/out/model.keras`."""

import re
from typing import NamedTuple

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import is_sweep

MAX_INPUTS = 100

_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_SOURCE = re.compile(r"(job|best|all):([^/]+)(?:/(.*))?", re.DOTALL)
_MAX_CHARACTERS = 4096


class Source(NamedTuple):
    kind: str
    """`job`; `best`, for a sweep's best job; or `all`, for each of a sweep's jobs that succeeded."""
    origin: str
    """A job's or a sweep's id. Before a submit it can also be a job's name."""
    path: str = ""
    metric: str = ""

    def __str__(self) -> str:
        metric = f":{self.metric.replace('/', '%2F')}" if self.metric else ""
        return f"{self.kind}:{self.origin}{metric}{'/' if self.path else ''}{self.path}"


def parse_source(text: str) -> Source:
    if len(text) > _MAX_CHARACTERS or "\0" in text or not (match := _SOURCE.fullmatch(text.strip())):
        raise InvalidInputError(
            f'"{text[:80]}" is not a source. Write, say, job:41, job:41/model.keras or best:sweep-20.'
        )
    kind, origin = match[1], match[2]
    names = [name for name in (match[3] or "").split("/") if name not in ("", ".")]
    if ".." in names:
        raise InvalidInputError(f'"{text[:80]}" leads out of the job\'s outputs.')
    origin, _, metric = origin.partition(":") if kind == "best" else (origin, "", "")
    if kind == "job" and is_sweep(origin):
        raise InvalidInputError(f"{origin} is a sweep. Write best:{origin} or all:{origin}.")
    if kind != "job" and not is_sweep(origin):
        raise InvalidInputError(f'"{origin[:80]}" is not a sweep\'s id, as in {kind}:sweep-20.')
    return Source(kind, origin, "/".join(names), metric.replace("%2F", "/"))


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInputError(f'"{name[:80]}" cannot be an input\'s name. Use letters, digits and _ . -')
