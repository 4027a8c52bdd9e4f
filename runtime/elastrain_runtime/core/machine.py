"""What decides the bits of a framework's results on this machine, beside the framework itself."""

import ctypes
import functools
import os
import platform
from pathlib import Path

import numpy as np

from elastrain_runtime.core.errors import Declined

_KERNEL_CHOOSING_FLAGS = ("avx", "amx", "fma", "f16c", "sse4", "sve", "asimd", "bf16", "i8mm")
_LIBRARIES = {"cuDNN": ("cudnn", [9, 8]), "cuBLAS": ("cublas", [13, 12, 11])}


@functools.cache
def setting(is_on_a_gpu: bool) -> dict[str, str]:
    """Call it once the framework has found the GPU, and so has loaded CUDA's libraries."""
    if is_on_a_gpu:  # the job manager keeps an exact job's chief on one type of card
        versions = {name: _version_of(*library) for name, library in _LIBRARIES.items()}
        return {"NumPy": np.__version__, "the device": "GPU", **versions}
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line.split()[2:] for line in lines if line.startswith(("flags", "Features"))), [])
    device = " ".join([platform.machine(), *sorted(f for f in flags if f.startswith(_KERNEL_CHOOSING_FLAGS))])
    return {"NumPy": np.__version__, "the device": device}


def require_the_chiefs(own: dict[str, str], chiefs: dict[str, str]) -> None:
    for name, value in own.items():
        if chiefs.get(name, value) != value:
            raise Declined(f"{name} is {value} on an added worker, and {chiefs[name]} on the chief")


def difference_in(then: dict[str, str], now: dict[str, str]) -> str:
    """As a clause."""
    differing = [name for name in now if then.get(name, now[name]) != now[name] and then[name]]
    return " and ".join(f"{name} was {then[name]} and is now {now[name]}" for name in differing)


def unusable_card(framework: str, sees_a_gpu: bool) -> str:
    """A clause, if the node has given this worker a card that the framework cannot use."""
    if sees_a_gpu or not os.getenv("CUDA_VISIBLE_DEVICES", "").startswith("GPU-"):
        return ""
    return (
        f"{framework} cannot use its GPU, and computes on the CPU. The node lacks {framework}'s CUDA "
        "libraries, or its container has lost the card"
    )


def _version_of(name: str, majors: list[int]) -> str:
    """Of the library that this process has loaded. Both kinds tell it by the same call."""
    for major in majors:
        try:
            library = ctypes.CDLL(f"lib{name}.so.{major}", os.RTLD_NOLOAD)
        except OSError:
            continue
        numbers = [ctypes.c_int() for _ in range(3)]
        for place, number in enumerate(numbers):
            getattr(library, f"{name}GetProperty")(place, ctypes.byref(number))
        return ".".join(str(number.value) for number in numbers)
    return ""
