"""Tensors as bytes, and the sum of gradients on their device."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from elastrain_runtime.core.link import Array
from elastrain_runtime.core.vectors import Spec
from elastrain_runtime.frameworks.torch import internals

Tensor = Any


class Layout(NamedTuple):
    """All of a tensor but its bytes. Kernels depend on the strides, so a copy keeps them."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(name_of(tensor.dtype), tuple(tensor.shape), dense(tensor).stride(), tensor.device.type)

    def over(self, content: Tensor) -> Tensor:
        """A view of these bytes, or of this flat tensor."""
        if not content.numel():
            return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device=content.device)
        return content.view(getattr(torch, self.dtype)).as_strided(self.shape, self.strides)


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def dense(tensor: Tensor) -> Tensor:
    """Itself, if its elements fill a stretch of memory in some order."""
    if tensor.is_contiguous():
        return tensor
    return tensor if tensor.permute(tensor.dim_order()).is_contiguous() else tensor.contiguous()


def flat(tensor: Tensor) -> Tensor:
    return dense(tensor.detach()).as_strided((tensor.numel(),), (1,))


def bytes_in(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def array_of(tensor: Tensor) -> Array:
    """Its bytes. On a CPU it shares the tensor's memory."""
    array: Array = bytes_in(tensor).cpu().numpy()
    return array


def fingerprints(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """They tell a change without a copy, at the cost of one wait for the device."""
    sums = []
    for content in map(bytes_in, tensors):
        is_in_words = content.numel() and not (content.numel() % 8 or content.storage_offset() % 8)
        sums.append((content.view(torch.int64) if is_in_words else content).sum(dtype=torch.int64))
    numbers = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
    return list(zip(map(internals.version_of, tensors), numbers, strict=True))


def packed(value: Any) -> Array:
    """A pickle. PyTorch's own way would send all the storage behind a view."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, torch.Tensor) and is_plain(thing):
                return tensor_from, (array_of(thing), Layout.of(thing))
            return NotImplemented

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpacked(value: Any) -> Any:
    """What has not travelled stays as it is."""
    return pickle.loads(value.data) if isinstance(value, np.ndarray) else value


def tensor_from(content: Array, layout: Layout) -> Tensor:
    """In fresh memory, since some kernels round otherwise at another alignment."""
    memory = torch.empty(len(content), dtype=torch.uint8, device="cpu")
    memory.numpy()[:] = content
    return layout.over(memory.to(layout.device))


class TorchVectors:
    may_overwrite_parts = True

    def __init__(self, device: str) -> None:
        self._device, self.is_on_a_device = device, device != "cpu"

    def add(self, one: Sequence[Tensor], other: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        if one and in_place:
            internals.add_each_in_place(one, other)
        return list(one if in_place or not one else internals.add_each(one, other))

    def cut(self, vector: Tensor, start: int, stop: int) -> Tensor:
        return vector[start:stop]

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(pieces))

    def to_host(self, values: Sequence[Any]) -> list[Array]:
        return [array_of(each) if isinstance(each, torch.Tensor) else packed(each) for each in values]

    def from_host(self, array: Array, spec: Spec) -> Tensor:
        if not spec[0]:
            return self.empty(spec)
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, spec[1])).to(self._device)

    def empty(self, spec: Spec) -> Tensor:
        return torch.empty(spec[0], dtype=getattr(torch, spec[1]), device=self._device)

    def export(self, vectors: Sequence[Tensor]) -> list[Any]:
        if self._device == "cuda":
            torch.cuda.current_stream().synchronize()
        return list(map(torch.utils.dlpack.to_dlpack, vectors))
