"""What the hot loops share: how they are compiled, and their random numbers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Dice = NDArray[np.uint64]


def kernel(function: F) -> F:
    """Compiles a function on its first call, and keeps the machine code on disk.

    A kernel cannot allocate. In return Numba counts no references to arrays, which in small functions
    takes longer than their work. Numba notices a change only in a kernel's own file: after editing a
    kernel that another file calls, delete `__pycache__`.
    """
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "forceinline": True}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder can be written
        return cast(F, numba.njit(**options)(function))


def new_dice(rng: np.random.Generator) -> Dice:
    return np.array([rng.bit_generator.random_raw()], np.uint64)


@kernel
def uniform(dice: Dice) -> float:
    """From 0 up to 1, by the high bits of a 64-bit linear congruential generator."""
    dice[0] = dice[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return float(np.int64(dice[0] >> np.uint64(11))) / 2.0**53


@kernel
def below(dice: Dice, count: int) -> int:
    return int(uniform(dice) * count)
