"""The arguments of a call, and how they are cut into rows."""

from collections.abc import Sequence
from typing import Any

import torch

from elastrain_runtime.core.parts import BatchSize
from elastrain_runtime.frameworks.torch import internals, tensors
from elastrain_runtime.frameworks.torch.copies import NotSpread

_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Arguments:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.given = tuple(args), kwargs
        self._leaves, self._structure = internals.flatten(self.given)
        self.tensors = [each for each in self._leaves if isinstance(each, torch.Tensor)]
        self.signature = _described(self.given)
        """Calls with the same one take the same course, as far as the arguments show."""
        self.numbers = "".join(f" {each}" for each in self._leaves if type(each) in (int, float))

    def require_sendable(self) -> None:
        """Raises NotSpread."""
        _require_plain(self.given)

    @property
    def batch_size(self) -> BatchSize:
        """By the first tensor."""
        first = next((each for each in self.tensors if each.ndim), None)
        if first is None:
            return BatchSize(0)
        return BatchSize(
            len(first), first.shape[1] if first.ndim == 2 and not first.is_floating_point() else 0
        )

    def with_rows(self) -> list[bool]:
        """For each tensor, whether it seems to have a row for each example."""
        rows = self.batch_size.rows
        return [bool(each.ndim) and len(each) == rows for each in self.tensors]

    def rows_by(self, is_cut: Sequence[bool]) -> int:
        """0 if those tensors disagree."""
        lengths = {len(each) for each, cut in zip(self.tensors, is_cut, strict=True) if cut}
        return lengths.pop() if len(lengths) == 1 else 0

    def as_views(self) -> "Arguments":
        leaves = [each.view_as(each) if isinstance(each, torch.Tensor) else each for each in self._leaves]
        return Arguments(*internals.unflatten(leaves, self._structure))

    def taking(self, rows: slice | Sequence[int], is_cut: Sequence[bool], *, detached: bool = True) -> Any:
        """Each tensor in fresh memory, just as another worker would receive it."""
        own = [each.detach() if detached else each for each in self.tensors]
        pieces = ((each[rows] if cut else each).clone() for each, cut in zip(own, is_cut, strict=True))
        leaves = [next(pieces) if isinstance(each, torch.Tensor) else each for each in self._leaves]
        return internals.unflatten(leaves, self._structure)


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{value.ndim}"
    if type(value) in (tuple, list):
        return f"({','.join(map(_described, value))})"
    if type(value) is dict:
        return f"{{{','.join(f'{key}:{_described(each)}' for key, each in value.items())}}}"
    return (
        repr(value)
        if isinstance(value, bool) or (isinstance(value, str) and len(value) < 30)
        else type(value).__name__
    )


def _require_plain(value: Any) -> None:
    if type(value) in (tuple, list, dict):
        for each in value.values() if isinstance(value, dict) else value:
            _require_plain(each)
    elif not (tensors.is_plain(value) if isinstance(value, torch.Tensor) else type(value) in _VALUES):
        raise NotSpread(f"it is given a {type(value).__name__}, which cannot be cut into rows")
