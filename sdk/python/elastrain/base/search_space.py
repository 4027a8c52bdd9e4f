"""A search's parameters, defaults and limits. The client and the job manager apply the same ones."""

import math
import re
from collections.abc import Mapping, Sequence

from elastrain.base import metric_lines, sweep
from elastrain.base.errors import InvalidInputError
from elastrain.base.ranking import higher_is_better
from elastrain.v1.job_pb2 import JobSpec
from elastrain.v1.search_pb2 import Search, SearchAxis

DEFAULT_TRIALS, DEFAULT_AT_ONCE, DEFAULT_MIN_REPORTS = 20, 4, 2
MAX_AXES = 32

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_RANGE = re.compile(rf"(log:)?\s*({_NUMBER})\s*\.\.\s*({_NUMBER})")
_LARGEST = 1e15


def read_axis(name: str, text: str) -> SearchAxis:
    """From `log:1e-5..1e-1`, `0.0..0.5`, `2..8` or `relu,gelu`."""
    if ends := _RANGE.fullmatch(text.strip()):
        whole = all(end.lstrip("+-").isdecimal() for end in (ends[2], ends[3]))
        return SearchAxis(name=name, low=float(ends[2]), high=float(ends[3]), log=bool(ends[1]), whole=whole)
    if text.strip().startswith("log:") or re.fullmatch(r"[-+.\w]*\.\.[-+.\w]*", text.strip()):
        raise InvalidInputError(f'search: {name}: "{text[:80]}" is no range. Write 2..8 or log:1e-5..1e-1.')
    return choice_of(name, sweep.read_values(name, text))


def choice_of(name: str, values: Sequence[str]) -> SearchAxis:
    if not values:
        raise InvalidInputError(f"search: {name} needs some values.")
    return SearchAxis(name=name, choices=values)


def asked_for(
    axes: Sequence[SearchAxis],
    trials: int | None,
    at_once: int | None,
    by: str | None,
    stop_early: str | None,
    highest_is_best: bool | None,
    min_reports: int | None,
) -> Search:
    """From the flags of `submit`, or the SDK's arguments. None stands for the default."""
    if by and stop_early and by != stop_early:
        raise InvalidInputError(f"search: it has one metric, and was given both {by} and {stop_early}.")
    if min_reports is not None and not stop_early:
        raise InvalidInputError("search: min_reports goes with stop_early.")
    for key, count in {"trials": trials, "at_once": at_once, "min_reports": min_reports}.items():
        if count is not None and not (isinstance(count, int) and 1 <= count < 2**31):
            raise InvalidInputError(
                f"search: {key} is {count}. Give a whole number from 1 to {sweep.MAX_JOBS}."
            )
    return Search(
        axes=axes,
        trials=trials or 0,
        at_once=at_once or 0,
        metric=by or stop_early or "",
        stop_early=bool(stop_early),
        highest_is_best=highest_is_best,
        min_reports=min_reports or 0,
    )


def complete(given: Search, spec: JobSpec) -> Search:
    """With its defaults. It refuses a search that could not make all of its trials from `spec`."""
    search = Search(
        axes=given.axes,
        trials=given.trials or DEFAULT_TRIALS,
        at_once=given.at_once or DEFAULT_AT_ONCE,
        metric=given.metric,
        highest_is_best=given.highest_is_best if given.HasField("highest_is_best") else None,
        stop_early=given.stop_early,
        min_reports=given.min_reports or DEFAULT_MIN_REPORTS,
    )
    for key, value, most in [
        ("the number of parameters", len(search.axes), MAX_AXES),
        ("trials", search.trials, sweep.MAX_JOBS),
        ("at_once", search.at_once, sweep.MAX_JOBS),
        ("min_reports", search.min_reports, sweep.MAX_JOBS),
    ]:
        if not 1 <= value <= most:
            raise InvalidInputError(f"search: {key} is {value}. It must be from 1 to {most}.")
    if len({axis.name for axis in search.axes}) < len(search.axes):
        raise InvalidInputError("search: a name is given twice.")
    for axis in search.axes:
        _check_axis(axis)
    _settle_the_metric(search)
    trial_spec(spec, longest_values(search.axes))
    return search


def trial_spec(spec: JobSpec, values: Mapping[str, str]) -> JobSpec:
    """A trial gets its values as a sweep's job does."""
    try:
        return next(sweep.expand(spec, {name: [value] for name, value in values.items()}))
    except InvalidInputError as error:
        raise InvalidInputError(f"search: {str(error).removeprefix('sweep: ')}") from None


def longest_values(axes: Sequence[SearchAxis]) -> dict[str, str]:
    return {axis.name: max(axis.choices or [text_of(axis, axis.high)], key=len) for axis in axes}


def text_of(axis: SearchAxis, number: float) -> str:
    """Six digits are enough to search with, and can still be read. An end of the range is kept whole."""
    if axis.whole:
        return str(round(number))
    return repr(min(max(float(f"{number:.6g}"), axis.low), axis.high))


def _check_axis(axis: SearchAxis) -> None:
    where = f"search: {axis.name[:80]}"
    if axis.choices:
        if "" in axis.choices or not len(set(axis.choices)) == len(axis.choices) <= sweep.MAX_JOBS:
            raise InvalidInputError(
                f"{where} needs up to {sweep.MAX_JOBS} values that are not empty and differ."
            )
    elif not all(math.isfinite(end) and abs(end) <= _LARGEST for end in (axis.low, axis.high)):
        raise InvalidInputError(f"{where}: the ends of a range lie within {_LARGEST:g} of zero.")
    elif axis.low >= axis.high:
        raise InvalidInputError(f"{where}: {axis.low:g}..{axis.high:g} does not rise.")
    elif axis.log and axis.low <= 0:
        raise InvalidInputError(f"{where}: a log range starts above zero.")
    elif axis.whole and (axis.low % 1 or axis.high % 1):
        raise InvalidInputError(f"{where}: a range of whole numbers needs whole ends.")


def _settle_the_metric(search: Search) -> None:
    if not search.metric:
        if search.stop_early or search.HasField("highest_is_best"):
            raise InvalidInputError("search: name the metric, as in --by val_loss or --stop-early val_loss.")
        return
    metric_lines.checked(None, {search.metric: 0})
    if not search.HasField("highest_is_best"):
        if (rises := higher_is_better(search.metric)) is None:
            raise InvalidInputError(
                f'search: the name "{search.metric}" does not tell what is best. Give --highest or --lowest.'
            )
        search.highest_is_best = rises
