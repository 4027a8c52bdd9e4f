"""One spread call, as a node of the script's own graph.

Forward, the rows go out in parts, and the outputs are joined. The script computes its loss on the whole batch
as it always did. Backward, the outputs' gradients go out, and the weights' are added in the fixed order.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.core.tree_sum import share_of
from elastrain_runtime.frameworks.torch import internals, modes
from elastrain_runtime.frameworks.torch.copies import Absent, NotSpread, attached_copy
from elastrain_runtime.frameworks.torch.mirror import Outcome, Version
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.replica import Request, run_forward, statistics_of
from elastrain_runtime.frameworks.torch.spreading.arguments import Arguments
from elastrain_runtime.frameworks.torch.spreading.trial import is_a_cache
from elastrain_runtime.frameworks.torch.tensors import Tensor

Run = Callable[[Version, Sequence[Request]], Outcome]

_NO_CACHE = (
    "A call that Elastrain spreads returns no past_key_values. Submit the job with logical_workers: 1."
)

_numbers = itertools.count(1)
_awaited: "weakref.WeakValueDictionary[int, SpreadCall]" = weakref.WeakValueDictionary()


def awaited_calls() -> frozenset[int]:
    return frozenset(_awaited)


class SpreadCall:
    def __init__(
        self,
        version: Version,
        arguments: Arguments,
        is_cut: Sequence[bool],
        axes: Sequence[int],
        parts: int,
        run: Run,
        device: str,
    ) -> None:
        self._version, self._arguments, self._is_cut, self._axes = version, arguments, is_cut, axes
        self._run, self._device, self._number = run, device, next(_numbers)
        self._rows = rows = arguments.rows_by(is_cut)
        self._spans = [share_of(rows, parts, part) for part in range(parts)]
        key, present, needs = (
            modes.next_key(),
            Modes.present(device),
            [each.requires_grad for each in arguments.tensors],
        )
        self._requests = [
            Request(
                "forward",
                version.variable.index,
                (self._number, part),
                derive(key, part),
                present,
                arguments.taking(slice(*span), is_cut),
                needs,
            )
            for part, span in enumerate(self._spans)
        ]
        self._sizes: list[list[int]] = []
        """Of each output's pieces."""

    def result(self) -> Any:
        """Raises NotSpread, having changed nothing."""
        _awaited[self._number] = self
        outcome = self._run(
            self._version, [each._replace(awaited=awaited_calls()) for each in self._requests]
        )
        first, pieces = (
            outcome.first,
            list(zip(*(answer.tensors for answer in outcome.answers), strict=False)),
        )
        assert first
        try:
            joined = [torch.cat(some, axis) for some, axis in zip(pieces, self._axes, strict=True)]
        except (RuntimeError, ValueError):
            raise NotSpread("the shapes that it returns depend on the data") from None
        self._sizes = [
            [each.shape[axis] for each in some] for some, axis in zip(pieces, self._axes, strict=True)
        ]
        self._move_statistics([answer.statistics for answer in outcome.answers])
        if first.has_drawn:
            modes.move_on()
        flags = list(map(any, zip(*(answer.flags for answer in outcome.answers), strict=True)))
        outputs = iter(_Node.apply(self, joined, flags, *self._arguments.tensors, *self._version.weights))
        leaves = [
            next(outputs) if isinstance(e, torch.Tensor) else Absent(_NO_CACHE) if is_a_cache(e) else e
            for e in first.leaves
        ]
        return internals.unflatten(leaves, first.structure)

    def gradients(self, of_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of the arguments, and then of the weights."""
        pieces = [
            [None] * len(sizes) if whole is None else [each.clone() for each in whole.split(sizes, axis)]
            for whole, sizes, axis in zip(of_outputs, self._sizes, self._axes, strict=True)
        ]
        if torch.is_grad_enabled():
            return self._differentiable_gradients(pieces)
        requests = [
            request._replace(
                kind="backward", gradients=[some[part] for some in pieces], awaited=awaited_calls()
            )
            for part, request in enumerate(self._requests)
        ]
        outcome = self._run(self._version, requests)
        by_argument = zip(*(answer.tensors for answer in outcome.answers), strict=True)
        return [
            *map(self._joined, self._arguments.tensors, self._is_cut, by_argument),
            *outcome.gradients(self._version),
        ]

    def _joined(self, argument: Tensor, is_cut: bool, pieces: Sequence[Tensor | None]) -> Tensor | None:
        if not (found := [each for each in pieces if each is not None]):
            return None
        if not is_cut:
            return sum(found[1:], found[0])
        spans = zip(pieces, self._spans, strict=True)
        return torch.cat(
            [torch.zeros_like(argument[slice(*span)]) if each is None else each for each, span in spans]
        )

    def _differentiable_gradients(self, pieces: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
        """As for a gradient penalty. A graph cannot span processes, so the chief runs the parts again."""
        # Views, so that this gradient stops at the call, and the next one goes on through them.
        arguments = self._arguments.as_views()
        module, own = attached_copy(self._version.blueprint)
        weights = [
            view
            for view, each in zip(own, self._version.blueprint.described, strict=True)
            if each.requires_grad
        ]
        outputs, gradients = [], []
        for part, (request, span) in enumerate(zip(self._requests, self._spans, strict=True)):
            attached = request._replace(
                arguments=arguments.taking(slice(*span), self._is_cut, detached=False)
            )
            forward = run_forward(module, attached, self._device, as_leaves=False)
            for output, some in zip(forward.outputs, pieces, strict=True):
                if some[part] is not None and output.requires_grad:
                    outputs.append(output)
                    gradients.append(some[part])
        inputs = [*arguments.tensors, *weights]
        wanted = [each for each in inputs if each.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=True, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in inputs]

    def _move_statistics(self, of_parts: Sequence[Tensor | None]) -> None:
        """To the parts' mean, by their rows. In float64, so that a count stays whole."""
        if of_parts[0] is None:
            return
        mean = (
            sum(
                each * (stop - start)
                for each, (start, stop) in zip(of_parts, self._spans, strict=True)
                if each is not None
            )
            / self._rows
        )
        buffers = [every[name] for every, name in statistics_of(self._version.copy.module)]
        for buffer, values in zip(
            buffers, torch.split(mean, [each.numel() for each in buffers]), strict=True
        ):
            buffer.data.copy_(values.view(buffer.shape))


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, call: SpreadCall, outputs: list[Tensor], flags: list[bool], *inputs: Tensor
    ) -> Any:
        context.call = call
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(each for each, flag in zip(outputs, flags, strict=True) if not flag)
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        return None, None, None, *context.call.gradients(gradients)
