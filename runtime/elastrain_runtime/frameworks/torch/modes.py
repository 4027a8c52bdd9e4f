"""PyTorch's global state that a result depends on: its choice of kernels, autocast, and its generators."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from elastrain_runtime.core import machine
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.generators import global_generators

_SWITCHES = {
    "cudnn": ["enabled", "benchmark", "deterministic"],
    "mkldnn": ["enabled"],
}
_ATTENTION_KERNELS = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")


def setting(device: str) -> dict[str, str]:
    """What decides the bits of a result."""
    return {"PyTorch": str(torch.__version__)} | machine.setting(device == "cuda")


class Modes(NamedTuple):
    threads: int
    default_dtype: Any
    switches: tuple[bool, ...]
    attention: tuple[bool, ...]
    precision: tuple[Any, Any]
    is_deterministic: bool
    autocast: Any
    """Its type, or None."""

    @classmethod
    def present(cls, device: str) -> Self:
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            tuple(getattr(getattr(torch.backends, b), name) for b in _SWITCHES for name in _SWITCHES[b]),
            tuple(getattr(torch.backends.cuda, f"{name}_enabled")() for name in _ATTENTION_KERNELS),
            _precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        )

    def adopt(self) -> None:
        """For good, as an added worker does. Autocast is left to `autocasting`."""
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        switches = ((backend, name) for backend in _SWITCHES for name in _SWITCHES[backend])
        for (backend, name), value in zip(switches, self.switches, strict=True):
            setattr(getattr(torch.backends, backend), name, value)
        for name, value in zip(_ATTENTION_KERNELS, self.attention, strict=True):
            getattr(torch.backends.cuda, f"enable_{name}")(value)
        _set_precision(self.precision)
        use_deterministic_kernels(self.is_deterministic)

    @contextlib.contextmanager
    def autocasting(self, device: str) -> Iterator[None]:
        """Parts must share no cast of a weight, or one backward pass would run through another's graph."""
        torch.clear_autocast_cache()
        try:
            with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
                yield
        finally:
            torch.clear_autocast_cache()


def _precision() -> tuple[Any, Any]:
    """Whether matrix products and convolutions may use TF32. PyTorch 2.9 has a new way to ask."""
    if hasattr(torch.backends, "fp32_precision"):
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32


def _set_precision(precision: tuple[Any, Any]) -> None:
    if precision == _precision():
        return
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = precision
    else:
        torch.set_float32_matmul_precision(precision[0])
        torch.backends.cudnn.allow_tf32 = precision[1]


@contextlib.contextmanager
def without_tensor_float_32(device: str) -> Iterator[None]:
    before = _precision()
    if device == "cuda":
        _set_precision(("ieee", "ieee") if hasattr(torch.backends, "fp32_precision") else ("highest", False))
    try:
        yield
    finally:
        _set_precision(before)


def use_deterministic_kernels(is_on: bool, *, is_strict: bool = False) -> None:
    """Past `torch.use_deterministic_algorithms`, which imports the compiler and takes a second to do so."""
    torch._C._set_deterministic_algorithms(is_on, warn_only=not is_strict)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if is_on:
        torch.backends.cudnn.benchmark = False


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """In an exact job, an operation that has no deterministic kernel raises, where it would only warn."""
    is_on = torch.are_deterministic_algorithms_enabled()
    was_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    use_deterministic_kernels(is_on, is_strict=True)
    try:
        yield
    finally:
        use_deterministic_kernels(is_on, is_strict=was_strict)


# Generators

OTHERS = 3
"""So many of the generators' states, the first, are Python's and NumPy's."""


def _generators() -> list[Any]:
    """Asking for a card's would start CUDA."""
    on_a_card = torch.cuda.default_generators[:1] if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_a_card]


def generator_states() -> list[Any]:
    """Of every global generator, in a form that can be compared and pickled."""
    python, _, entropy = global_generators()
    _, keys, *rest = np.random.get_state()
    states = [each.get_state().numpy().tobytes() for each in _generators()]
    return [python.getstate(), entropy.getstate(), (np.asarray(keys).tobytes(), *rest), *states]


def set_generator_states(states: list[Any]) -> None:
    python, _, entropy = global_generators()
    python.setstate(states[0])
    entropy.setstate(states[1])
    keys, position, has_gauss, gauss = states[2]
    np.random.set_state(("MT19937", np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    for generator, state in zip(_generators(), states[3:], strict=False):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def seed_all(key: int) -> None:
    random.seed(key)
    global_generators()[2].seed(derive(key, "entropy"))
    np.random.seed(derive(key, "numpy") % 2**32)
    for generator in _generators():
        generator.manual_seed(derive(key, "torch"))


@contextlib.contextmanager
def keyed(key: int) -> Iterator[None]:
    """Inside, all draws depend on the key alone. Afterwards the generators are as they were."""
    before = generator_states()
    seed_all(key)
    try:
        yield
    finally:
        set_generator_states(before)


def next_key() -> int:
    """From the state of PyTorch's generator, without moving it. So a script that seeds it gets its way."""
    state = torch.default_generator.get_state().numpy()
    return int.from_bytes(hashlib.blake2b(state.data, digest_size=8).digest(), "little")


def move_on() -> None:
    torch.empty((), dtype=torch.int64, device="cpu").random_()
