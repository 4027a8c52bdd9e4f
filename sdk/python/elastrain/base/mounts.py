"""Folders of a node, as a job asks for them and as its admin allows them: `PATH` or `PATH:rw`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from elastrain.base.errors import InvalidInputError

MAX_MOUNTS = 32
MAX_CHARACTERS = 1024


class Mount(NamedTuple):
    path: PurePosixPath
    is_writable: bool

    def __str__(self) -> str:
        return f"{self.path}{':rw' * self.is_writable}"

    def allows(self, asked: "Mount") -> bool:
        return asked.path.is_relative_to(self.path) and self.is_writable >= asked.is_writable


def parse_mount(text: str) -> Mount:
    name, colon, mode = text.partition(":")
    path, shown = PurePosixPath(re.sub("^/+", "/", name)), ascii(text[:80])
    if colon and mode not in ("ro", "rw"):
        raise InvalidInputError(f"{shown}: write PATH or PATH:rw. A job finds a folder at its own path.")
    if not path.is_absolute() or ".." in path.parts or not path.name:
        raise InvalidInputError(
            f"{shown}: give a folder's absolute path, without `..`, such as /srv/corpora."
        )
    if len(text) > MAX_CHARACTERS or re.search(r"[\x00-\x1f\x7f]", text):
        raise InvalidInputError(f"{shown}: a path is one line of up to {MAX_CHARACTERS:,} characters.")
    return Mount(path, mode == "rw")


def problem_with_mounts(texts: Sequence[str]) -> str:
    if len(texts) > MAX_MOUNTS:
        return f"a job can have up to {MAX_MOUNTS}."
    try:
        paths = [parse_mount(text).path for text in texts]
    except InvalidInputError as error:
        return str(error)
    for inner, outer in itertools.permutations(paths, 2):
        if inner.is_relative_to(outer):
            return f"{inner} is part of {outer}. Give only one of them."
    return ""


def not_allowed(asked: Iterable[str], allowed: Iterable[str]) -> list[str]:
    """By their names alone. Only the node can tell where a link leads."""
    offers = list(map(parse_mount, allowed))
    return [text for text in asked if not any(offer.allows(parse_mount(text)) for offer in offers)]
