"""The three calls by which workers exchange arrays. An engine moves bytes, and never computes with them."""

import math
import weakref
from collections import deque
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

Vector = NDArray[Any]

ALIGNMENT_BYTES = 64
"""TensorFlow computes on memory that is aligned so without copying it first."""

# The C library maps larger blocks afresh each time, and the kernel then takes longer to fill in their pages
# than we take to add them. So those that a step has let go are kept for the next.
_MAPPED_BYTES = 2**25
_spare: deque[Vector] = deque(maxlen=3)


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
    memory = _allocate(size + ALIGNMENT_BYTES)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def _allocate(size: int) -> Vector:
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8)
    try:
        while len(memory := _spare.pop()) != size:
            continue
    except IndexError:
        memory = np.empty(size, np.uint8)
    lent = np.frombuffer(memory.data, np.uint8)  # every view, and every tensor on one, keeps this alive
    weakref.finalize(lent, _spare.append, memory)
    return lent
