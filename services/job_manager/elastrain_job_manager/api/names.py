"""Resource names, filters and pages, as requests give them."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from elastrain.base.errors import InvalidInputError, NotFoundError
from elastrain.base.job_spec import MAX_TAGS
from elastrain.v1.job_pb2 import Job
from elastrain_job_manager.domain.records import State
from elastrain_job_manager.store.jobs import Narrowing

T = TypeVar("T")

_NUMBER = re.compile(r"[0-9]{1,18}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}")
_STATES: dict[int, State] = {Job.State.Value(f"STATE_{state.upper()}"): state for state in State}


def job_id(name: str) -> int:
    number = name.removeprefix("jobs/")
    if not _NUMBER.fullmatch(number):
        raise NotFoundError(f'There is no job "{number[:40]}". A job id is a number: see `elastrain jobs`.')
    return int(number)


def checked_name(name: str, noun: str) -> str:
    if not _NAME.fullmatch(name) or name == "me":
        raise InvalidInputError(
            f'"{name[:80]}" cannot be a {noun}\'s name. Use up to 63 letters, digits and . _ @ -, '
            'starting with a letter or a digit, and not "me".'
        )
    return name


def page_size(asked: int) -> int:
    if asked < 0:
        raise InvalidInputError("page_size cannot be negative.")
    return min(asked or 100, 1000)


def id_in_token(page_token: str) -> int | None:
    if page_token and not _NUMBER.fullmatch(page_token):
        raise InvalidInputError("page_token is not one that this call returned.")
    return int(page_token) if page_token else None


def page(items: Sequence[T], size: int, key: Callable[[T], object]) -> tuple[Sequence[T], str]:
    """The first `size` items, and the token for the rest if there are more."""
    return items[:size], str(key(items[size - 1])) if len(items) > size else ""


def printable(text: str, field: str) -> str:
    if len(text) > 200 or not text.isprintable():  # PostgreSQL cannot even compare a NUL
        raise InvalidInputError(f"{field}: give up to 200 printable characters.")
    return text


def narrowing(states: Sequence[int], since: Timestamp, tags: Sequence[str]) -> Narrowing:
    for state in set(states) - _STATES.keys():
        raise InvalidInputError(f"state: {state} is not a job's state.")
    if len(tags) > MAX_TAGS:
        raise InvalidInputError(f"tags: give up to {MAX_TAGS}.")
    return Narrowing(
        {_STATES[state] for state in states},
        since.seconds + since.nanos / 1e9 or None,
        [printable(tag, "tag") for tag in tags],
    )
