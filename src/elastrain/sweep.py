"""From one job and some lists of values, a job for each combination."""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence

from elastrain.errors import InvalidInputError
from elastrain.v1.job_pb2 import JobSpec

MAX_JOBS = 1000

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")


def read_axes(flags: Sequence[str]) -> dict[str, list[str]]:
    """From `lr=0.1,0.01` and the like."""
    axes: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, values = flag.partition("=")
        if not equals:
            raise InvalidInputError(f'--sweep: "{flag}" has no values. Write, say, lr=0.1,0.01.')
        if name.strip() in axes:
            raise InvalidInputError(f"--sweep: {name.strip()} is given twice.")
        axes[name.strip()] = [value.strip() for value in values.split(",")]
    return axes


def expand(spec: JobSpec, axes: Mapping[str, Sequence[str]]) -> list[JobSpec]:
    """The last axis varies fastest."""
    for name, values in axes.items():
        if not _NAME.fullmatch(name):
            raise InvalidInputError(f'sweep: "{name[:80]}" is not a name. Use letters, digits, _ and -.')
        if not values or "" in values or len(set(values)) < len(values):
            raise InvalidInputError(f"sweep: {name} needs values that are not empty and differ.")
    count = math.prod(map(len, axes.values()))
    if not axes or count > MAX_JOBS:
        raise InvalidInputError(
            f"sweep: it makes {count if axes else 0} jobs. It must be from 1 to {MAX_JOBS}."
        )
    return [_with(spec, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def _with(template: JobSpec, parameters: Mapping[str, str]) -> JobSpec:
    """Each value is a variable, and fills its `{name}`. If the job mentions neither, it is also a flag."""
    names = "|".join(map(re.escape, parameters))
    placeholder = re.compile(rf"(?<!\$)\{{({names})\}}")
    variable = {name: name.replace("-", "_") for name in parameters}
    said = " ".join([template.shell_command, *template.argv, *template.env.values()])
    unmentioned = [
        name for name in parameters if not re.search(rf"\{{{name}\}}|\$\{{?{variable[name]}\b", said)
    ]
    flags = [f"--{name}={parameters[name]}" for name in unmentioned]

    def fill(text: str) -> str:
        return placeholder.sub(lambda match: parameters[match[1]], text)

    spec = JobSpec()
    spec.CopyFrom(template)
    spec.parameters.update(parameters)
    spec.env.update({name: fill(text) for name, text in template.env.items()})
    spec.env.update({variable[name]: value for name, value in parameters.items()})
    if spec.argv:
        spec.argv[:] = [*map(fill, template.argv), *flags]
    else:
        line = template.shell_command
        filled = placeholder.sub(lambda match: _quoted(parameters[match[1]], line[: match.start()]), line)
        spec.shell_command = " ".join([filled.rstrip(), *map(shlex.quote, flags)])
    return spec


def _quoted(value: str, line_so_far: str) -> str:
    """So that the shell reads it as text, inside either kind of quotes or none."""
    word = shlex.quote(value)
    unclosed = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(['"]).*""", r"\1", line_so_far, flags=re.DOTALL)[-1:]
    return f"{unclosed}{word}{unclosed}" if unclosed in ("'", '"') and word != value else word
