"""What the chief sends to a worker that makes batches: a recipe once, and then an order for each batch."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from elastrain_runtime.core.link import Array, Header


@dataclass(frozen=True, eq=False)
class Recipe:
    loader: str
    """As "module:function". The function takes `settings` and the parts, and returns a `Make`."""
    settings: Header
    parts: dict[str, Array]
    """A name stands for one content, so a worker is not sent again what it holds from the last recipe."""
    lanes: int
    """How many batches a process makes at once."""


class Order(NamedTuple):
    settings: Header
    element: list[Any]
    """What the batch is made from. Only arrays can be sent."""


Make = Callable[[Order], list[Array]]


class StateChanged(Exception):
    """Making a batch has changed the copy of the script's objects that it was made with."""


def digest_of(arrays: Sequence[Array]) -> str:
    hasher = hashlib.sha256()
    for array in map(np.atleast_1d, arrays):
        hasher.update(repr((array.shape, array.dtype.name)).encode())
        for start in range(0, len(array), 1024):
            rows = array[start : start + 1024]
            hasher.update(repr(rows.tolist()).encode() if rows.dtype == object else rows.tobytes())
    return hasher.hexdigest()
