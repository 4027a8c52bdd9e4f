"""From one job and some lists of values, a job for each combination."""

import functools
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from elastrain.base import shell_line
from elastrain.base.errors import InvalidInputError
from elastrain.v1.job_pb2 import JobSpec

MAX_JOBS = 1000
MAX_PLACES = 100
MAX_VALUE_CHARACTERS = 4096

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_PIECE = re.compile(rf"(?<!\w)(?:{_QUOTED.pattern})|\\,|.", re.DOTALL)
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_WHOLE_RANGE = re.compile(r"(-?[0-9]{1,18})\s*\.\.\s*(-?[0-9]{1,18})")
_NUMBER = r"[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_OTHER_RANGE = re.compile(rf"{_NUMBER}(?:\s*\.\.\.?\s*{_NUMBER})+")
# What may come before the job's own program in a line, and takes no flags of a sweep.
_PREPARING = {
    "",
    ".",
    "source",
    "cd",
    "export",
    "unset",
    "set",
    "ulimit",
    "umask",
    "module",
    "conda",
    "mkdir",
}
_PREPARING |= {"pip", "pip3", "echo", "cp", "ln", "tar", "unzip", "nvidia-smi"}


def read_axes(flags: Sequence[str]) -> dict[str, list[str]]:
    """From `lr=0.1,0.01` and the like."""
    return {name: read_values(name, text) for name, text in split_flags("--sweep", flags).items()}


def split_flags(option: str, flags: Sequence[str]) -> dict[str, str]:
    axes: dict[str, str] = {}
    for flag in flags:
        name, equals, values = flag.partition("=")
        if not equals:
            raise InvalidInputError(f'{option}: "{flag[:80]}" has no values. Write, say, lr=0.1,0.01.')
        if name.strip() in axes:
            raise InvalidInputError(f"{option}: {name.strip()} is given twice.")
        axes[name.strip()] = values
    return axes


def read_values(name: str, text: str) -> list[str]:
    """Commas part them, except in brackets or quotes. `0..9` stands for ten."""
    values = (value for item in _items(name, text) for value in _values_in(name, item.strip()))
    found = list(itertools.islice(values, MAX_JOBS + 1))
    if len(found) > MAX_JOBS:
        raise InvalidInputError(f"sweep: {name} has more values than the limit of {MAX_JOBS} jobs.")
    return found


def _items(name: str, text: str) -> Iterator[str]:
    item, expected = list[str](), list[str]()
    for piece in _PIECE.findall(text):
        if piece == "," and not expected:
            yield "".join(item)
            item = []
            continue
        if piece in ("'", '"') and not "".join(item).strip():
            raise InvalidInputError(f"sweep: in {name}, a {piece} is never closed.")
        if piece in _CLOSING:
            expected.append(_CLOSING[piece])
        elif expected and piece == expected[-1]:
            expected.pop()
        item.append("," if piece == "\\," else piece)
    if expected:
        raise InvalidInputError(f"sweep: {name} lacks a {expected[-1]}. If that is meant, quote the value.")
    yield "".join(item)


def _values_in(name: str, item: str) -> Iterator[str]:
    if _QUOTED.fullmatch(item):
        yield item[1:-1]
    elif ends := _WHOLE_RANGE.fullmatch(item):
        first, last = int(ends[1]), int(ends[2])
        if first > last:
            raise InvalidInputError(f'sweep: {name}: "{item}" runs backwards. Write {last}..{first}.')
        width = len(ends[1]) if ends[1].startswith("0") else 0
        yield from (f"{number:0{width}}" for number in range(first, last + 1))
    elif _OTHER_RANGE.fullmatch(item):
        raise InvalidInputError(
            f'sweep: {name}: "{item[:80]}" is no range of whole numbers. List the values, as in 0.1,0.01.'
        )
    else:
        yield item


def expand(spec: JobSpec, axes: Mapping[str, Sequence[str]]) -> Iterator[JobSpec]:
    """The last axis varies fastest. A bad sweep is refused at the call, before any job is made."""
    for name, values in axes.items():
        if not _NAME.fullmatch(name):
            raise InvalidInputError(f'sweep: "{name[:80]}" is not a name. Use letters, digits, _ and -.')
        if not values or "" in values or len(set(values)) < len(values):
            raise InvalidInputError(f"sweep: {name} needs values that are not empty and differ.")
        if max(map(len, values)) > MAX_VALUE_CHARACTERS:
            raise InvalidInputError(
                f"sweep: a value of {name} is past the limit of {MAX_VALUE_CHARACTERS} characters."
            )
    if len(set(map(_variable, axes))) < len(axes):
        raise InvalidInputError("sweep: two names differ only in - and _, and so would set one variable.")
    count = math.prod(map(len, axes.values()))
    if not axes or count > MAX_JOBS:
        raise InvalidInputError(
            f"sweep: it makes {count if axes else 0} jobs. It must be from 1 to {MAX_JOBS}."
        )
    if len(axes) > MAX_PLACES or sum(_all_text(spec).count(f"{{{name}}}") for name in axes) > MAX_PLACES:
        raise InvalidInputError(f"sweep: it fills more than the limit of {MAX_PLACES} places in a job.")
    template = _with_places_for(spec, list(axes))
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return (_filled(template, parameters) for parameters in combinations)


def _all_text(spec: JobSpec) -> str:
    return " ".join([spec.shell_command, *spec.argv, *spec.env.values()])


def _variable(name: str) -> str:
    return name.replace("-", "_")


def _with_places_for(given: JobSpec, names: Sequence[str]) -> JobSpec:
    """A value that the job mentions neither as `{name}` nor as `$name` gets the flag `--name={name}`."""
    spec = JobSpec()
    spec.CopyFrom(given)
    at = shell_line.place_of_line(spec.argv)
    line = spec.shell_command if at is None else spec.argv[at]
    for_shell = shell_line.without_comments(line)
    for_no_shell = " ".join([*(word for n, word in enumerate(spec.argv) if n != at), *spec.env.values()])
    flags = []
    for name in names:
        as_variable, as_place = re.compile(rf"\$\{{?{_variable(name)}\b"), re.compile(rf"(?<!\$)\{{{name}\}}")
        if as_variable.search(for_shell) or as_place.search(f"{for_shell} {for_no_shell}"):
            continue
        if as_variable.search(for_no_shell):
            raise InvalidInputError(f"sweep: no shell reads that ${_variable(name)}. Write {{{name}}}.")
        flags.append(f"--{name}={{{name}}}")
    if not spec.argv:
        spec.shell_command = _with_flags(line, flags)
    elif at is None or re.search(r"\$\{?[@*]", for_shell):
        spec.argv.extend(["sh", *flags] if flags and at == len(spec.argv) - 1 else flags)  # the first is $0
    else:
        spec.argv[at] = _with_flags(line, flags)
    return spec


def _with_flags(line: str, flags: Sequence[str]) -> str:
    """Only where it is beyond doubt which command is to get them."""
    if not flags:
        return line
    commands = [each for each in shell_line.commands_of(line) if each.words or each.operator != "\n"]
    *before, last = commands or [shell_line.Command([], 0, "")]
    if (
        not all(each.program in _PREPARING and each.operator in ("&&", ";", "\n") for each in before)
        or not (last.is_plain and last.operator in (";", "\n"))
        or shell_line.place_of_line(last.words) is not None
    ):
        raise InvalidInputError(
            f"sweep: it is not clear which of the line's commands is to get the values. Write their place "
            f"yourself, as in `python train.py {' '.join(flags)}`."
        )
    return " ".join([line[: last.end], *flags]) + line[last.end :].rstrip()


def _filled(template: JobSpec, parameters: Mapping[str, str]) -> JobSpec:
    """Each value is a variable, and fills its `{name}`."""
    placeholder = re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, parameters))})\}}")

    def fill(text: str) -> str:
        return placeholder.sub(lambda match: parameters[match[1]], text)

    def fill_line(line: str) -> str:
        return placeholder.sub(lambda match: _quoted(parameters[match[1]], line, match.start()), line)

    spec = JobSpec()
    spec.CopyFrom(template)
    spec.parameters.update(parameters)
    spec.env.update({name: fill(text) for name, text in template.env.items()})
    spec.env.update({_variable(name): value for name, value in parameters.items()})
    at = shell_line.place_of_line(template.argv)
    spec.argv[:] = [(fill_line if n == at else fill)(word) for n, word in enumerate(template.argv)]
    spec.shell_command = fill_line(template.shell_command)
    return spec


def _quoted(value: str, line: str, at: int) -> str:
    """So that the shell reads it as text, inside either kind of quotes or none."""
    if (word := shlex.quote(value)) == value:
        return word
    unclosed = _open_quote(line, at)
    return f"{unclosed}{word}{unclosed}"


@functools.lru_cache(maxsize=2 * MAX_PLACES)  # every job of a sweep asks the same
def _open_quote(line: str, at: int) -> str:
    closed = r"""\\.|(?<!\S)#[^\n]*|'[^']*'|"(?:\\.|[^"\\])*"|(['"]).*"""
    unclosed = re.sub(closed, r"\1", line[:at], flags=re.DOTALL)[-1:]
    return unclosed if unclosed in ("'", '"') else ""
