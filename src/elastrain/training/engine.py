"""The three calls by which workers exchange arrays. An engine moves bytes, and never computes with them."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

Vector = NDArray[Any]

ALIGNMENT_BYTES = 64
"""TensorFlow computes on memory that is aligned so without copying it first."""


class LinkError(Exception):
    """A worker is gone or silent. The engine is then useless, and a new one has to be made."""


class Engine(Protocol):
    """All members make the same calls in the same order, with contiguous arrays of one shape and type.

    What is sent is left unchanged, and a result is new memory that the caller may write to. Each call raises
    LinkError if a member that it needs is gone, or silent for too long.
    """

    rank: int
    size: int

    def all_to_all(self, rows: Vector) -> Vector:
        """Row r goes to rank r. Row r of the result came from rank r."""

    def all_gather(self, row: Vector) -> Vector:
        """Row r of the result came from rank r."""

    def broadcast(self, data: Vector) -> None:
        """Rank 0's `data` replaces everyone else's."""


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Vector:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)
