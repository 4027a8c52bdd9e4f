"""Notes the course that a call takes through a model's code, so that no branch goes untried."""

import os
import sys
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

import elastrain_runtime

_NOT_THE_MODELS = tuple(os.path.join(each.__path__[0], "") for each in (torch, elastrain_runtime))
_DESCRIBING = frozenset(["__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous"])
_DECIDING = frozenset(["__bool__", "__contains__", "item", "is_nonzero", "equal", "allclose"])
_COPYING_OUT = frozenset(["tolist", "numpy", "__array__", "__dlpack__"])
_CONVERTING = _COPYING_OUT | {"__int__", "__float__", "__index__"}

_CHOOSING_ONLY_A_KERNEL = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
"""These look at a batch's padding only to leave out a mask that would hide nothing."""
_ONLY_WARNING = "warn_if_padding_and_no_attention_mask"


class Course(NamedTuple):
    places: frozenset[int] = frozenset()
    """A hash for each operation, of its name and the lines of the model that led to it."""
    decisions: tuple[int, ...] = ()
    """Likewise for each truth that Python read from a tensor, with its value."""
    sizes_copied_out: frozenset[int] = frozenset()
    """Of the tensors that became lists or arrays."""


def noting_the_course(call: Callable[[], Any]) -> tuple[Any, Course]:
    with _Recorder() as recorder:
        result = call()
    return result, Course(frozenset(recorder.places), tuple(recorder.decisions), frozenset(recorder.sizes))


def is_only_choosing_a_kernel() -> bool:
    """Of the operation under way."""
    return _leaves_the_result_alone(_frames_of_the_model())


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.places: set[int] = set()
        self.decisions: list[int] = []
        self.sizes: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if torch.compiler.is_compiling() or (name := getattr(function, "__name__", "")) in _DESCRIBING:
            return result
        frames = _frames_of_the_model()
        place = hash((zlib.crc32(name.encode()), *[each.f_lineno or 0 for each in frames]))
        if (truth := _truth_read_by(name, args, result)) is not None:
            place = hash((place, truth))
            if not _leaves_the_result_alone(frames):
                self.decisions.append(place)
        elif name in _COPYING_OUT:
            self.sizes.add(args[0].numel())
        elif _is_empty(result):  # picking rows by a mask couples nothing until it finds some
            place = hash((place, 0))
        self.places.add(place)
        return result


def _truth_read_by(name: str, args: Any, result: Any) -> bool | None:
    if name in _DECIDING and isinstance(result, bool):
        return result
    is_read = name in _CONVERTING and args[0].dtype == torch.bool and args[0].numel() == 1
    return bool(args[0]) if is_read else None


def _is_empty(result: Any) -> bool:
    first = result[0] if type(result) is tuple and result else result
    return isinstance(first, torch.Tensor) and not first.numel()


def _frames_of_the_model() -> list[FrameType]:
    """The innermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and (code := frame.f_code) is not noting_the_course.__code__:
        if not code.co_filename.startswith(_NOT_THE_MODELS):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _leaves_the_result_alone(frames: list[FrameType]) -> bool:
    return any(
        each.f_globals.get("__name__") in _CHOOSING_ONLY_A_KERNEL or each.f_code.co_name == _ONLY_WARNING
        for each in frames[:1]
    )
