"""Arrays that a framework can use in place, from memory that is used again.

The C library hands each large block back to the kernel, which must then clear it for the next gradient.
"""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ALIGNMENT_BYTES = 64
_POOLED_BYTES = 2**18

_free: deque[mmap.mmap] = deque()


def aligned_empty(shape: int | Sequence[int], dtype: Any) -> Array:
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    if size >= _POOLED_BYTES:
        memory = np.frombuffer(block := _block_of(size + -size % _POOLED_BYTES), np.uint8)
        weakref.finalize(memory, _free.append, block).atexit = False  # every view keeps `memory` alive
    else:
        memory = np.empty(size + ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    aligned: Array = memory[start : start + size].view(dtype).reshape(shape)
    return aligned


def _block_of(size: int) -> mmap.mmap:
    """A new block displaces as much free memory, so the pool never passes the most that was in use."""
    for block in _free.copy():
        if len(block) == size and _take(block):
            return block
    displaced = 0
    for block in _free.copy():
        if displaced < size and _take(block):
            displaced += len(block)
    new = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        new.madvise(mmap.MADV_HUGEPAGE)
    return new


def _take(block: mmap.mmap) -> bool:
    """Without a lock, since a finalizer can run at any moment. False if another thread was first."""
    try:
        _free.remove(block)
    except ValueError:
        return False
    return True
