"""Finds out whether a call keeps its rows apart, on a copy of the module that is then thrown away.

Three checks each see what the others miss. No operation may reduce the rows, whatever the data. A row's
output must keep its very bits when other rows change, however small the coupling. And parts must give what
the whole batch gives, which shows a use of a row's position or of the size of the batch.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from elastrain_runtime.core.errors import cause_of
from elastrain_runtime.frameworks.torch import internals, modes, tensors
from elastrain_runtime.frameworks.torch.copies import Blueprint, Copy, NotSpread, copy_from
from elastrain_runtime.frameworks.torch.courses import Course, is_only_choosing_a_kernel
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.replica import Pass, Request, run_forward
from elastrain_runtime.frameworks.torch.spreading.arguments import Arguments
from elastrain_runtime.frameworks.torch.tensors import Tensor
from elastrain_runtime.frameworks.torch.watch import Watch

_CLONED_BYTES = 2**30
"""Of frozen tensors. A larger base model may not fit twice."""
_COMPARED_AT_ONCE = 2**22
"""Numbers. A language model's logits would not fit several times in float64."""
_MAY_FORGET_THE_ROWS = ("new_", "all", "any", "empty", "_unsafe_view", "is_", "equal")


def is_a_cache(leaf: Any) -> bool:
    """Transformers' models return their keys and values even in training, where nothing reads them."""
    return any(
        (kind.__name__, kind.__module__) == ("Cache", "transformers.cache_utils")
        for kind in type(leaf).__mro__
    )


class Trial:
    """Every method raises NotSpread."""

    def __init__(
        self,
        blueprint: Blueprint,
        arguments: Arguments,
        is_cut: Sequence[bool],
        device: str,
        *,
        with_all_rows: bool = False,
        key: int = 0,
        under: Modes | None = None,
    ) -> None:
        self._arguments, self._is_cut, self._device = arguments, is_cut, device
        self._modes, self._key = under or Modes.present(device), key
        self.places: set[int] = set()
        """In the model's code, which the checks have passed through."""
        self._copy = _throwaway_copy(blueprint)
        sizes = [n for each in [*blueprint.tensors, *arguments.tensors] for n in each.shape]
        is_a_count_of_rows = [
            cut and not axis
            for each, cut in zip(arguments.tensors, is_cut, strict=True)
            for axis in range(each.ndim)
        ]
        own = len(sizes) - len(is_a_count_of_rows)
        others = {
            *sizes[:own],
            *(n for n, is_rows in zip(sizes[own:], is_a_count_of_rows, strict=True) if not is_rows),
        }
        # A tensor then has rows just if this divides its size. Images are often pooled to 5 or 7.
        least = 11 if any(each.ndim > 3 for each in arguments.tensors) else 5
        primes = _primes_from(max(least, arguments.rows_by(is_cut) * with_all_rows))
        self._count = next(p for p in primes if all(n % p for n in others if n))
        self._rows = [n % max(arguments.rows_by(is_cut), 1) for n in range(self._count)]

    def axes_of_the_rows(self) -> list[int]:
        """For each tensor that the call returns."""
        with self._failures_as_causes():
            self._require_no_nested_tensors()
            self.require_no_state()
            if norms := internals.norms_with_statistics(self._copy.module):
                self._note_tried(self._run(self._rows).course)
            for norm in norms:
                if isinstance(norm, torch.nn.SyncBatchNorm):
                    raise NotSpread("it has a SyncBatchNorm, which needs the whole batch")
                norm.eval()
                if norm.running_mean is None:
                    norm.running_mean, norm.running_var = (
                        torch.full([norm.num_features], n, device=self._device) for n in (0.0, 1.0)
                    )
            with _Reductions(self._count) as reductions:
                whole = self._run(self._rows)
            axes = self._axes_in(whole)
            if reductions.first:
                raise NotSpread(f"it couples the rows of a batch, by {reductions.first}")
            if whole.has_drawn_outside_pytorch:
                raise NotSpread("it draws from Python or NumPy, and so may decide for the whole batch")
            self._require_rows_apart(whole)
            self._note_tried(whole.course)
            self._copy.module.eval()
            with self._in_full_precision():
                whole = self._run_as_the_script_would("forward")
                parts = [self._run(self._rows[:2]), self._run(self._rows[2:])]
            for number, axis in enumerate(self._axes_in(whole)):
                if not _is_close(
                    whole.outputs[number], torch.cat([each.outputs[number] for each in parts], axis)
                ):
                    raise NotSpread(
                        "it gives other results for a batch than for its parts, or draws in eval mode"
                    )
            return axes

    def has_a_summed_loss(self) -> bool:
        """Whether the parts' losses add up to the whole's."""
        with self._failures_as_causes():
            self._require_no_nested_tensors()
            in_training = self._run(self._rows, "loss")
            if in_training.has_drawn_outside_pytorch:
                return False
            if in_training.has_drawn:
                self._require_rows_apart(self._run(self._rows))
                self._copy.module.eval()
            with self._in_full_precision():
                whole = self._run_as_the_script_would("loss").outputs[0]
                parts = [self._run(rows, "loss").outputs[0] for rows in (self._rows[:2], self._rows[2:])]
        self._note_tried(in_training.course)
        return bool(whole != 0) and _is_close(whole, sum(parts))

    def course_of_the_batch(self) -> Course:
        """With just the rows that it was given."""
        with self._failures_as_causes():
            self._run(self._rows[:2])  # it may fill caches
            return self._run(range(self._arguments.rows_by(self._is_cut))).course

    def require_no_state(self, kind: Any = "forward") -> None:
        """A part must change nothing, and its backward pass must work."""
        copy = self._copy
        with self._failures_as_causes():
            before = tensors.fingerprints(copy.tensors)
            self._run(self._rows[:2], kind)  # it may fill caches
            watch = Watch("self", copy.module)
            request = self._request(self._rows[:2], kind)
            given = [
                each for each in internals.flatten(request.arguments)[0] if isinstance(each, torch.Tensor)
            ]
            as_given = tensors.fingerprints(given)
            with modes.strictly():
                forward = run_forward(copy.module, request, self._device)
                if outputs := [each for each in forward.outputs if each.requires_grad]:
                    if _one_leads_to_another(outputs):
                        raise NotSpread("it returns a value that another of its results is made from")
                    with modes.keyed(0), torch.autocast(self._device, enabled=False):
                        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
            if change := watch.change():
                raise NotSpread(f"its call changes {change}")
            if before != tensors.fingerprints(copy.tensors):
                raise NotSpread("its call writes to its own weights or buffers")
            if as_given != tensors.fingerprints(given):
                raise NotSpread("its call writes to its arguments")
            if any(each.grad is not None and each.grad.is_sparse for each in copy.tensors):
                raise NotSpread("it has sparse gradients")
            for each in copy.tensors:
                each.grad = None

    def _require_no_nested_tensors(self) -> None:
        """Such an encoder zeroes its padding, but not while its course is noted."""
        for each in self._copy.module.modules():
            if isinstance(each, torch.nn.TransformerEncoder) and not each.training and each.use_nested_tensor:
                raise NotSpread("it has a TransformerEncoder in eval mode, which works on nested tensors")

    def _note_tried(self, course: Course) -> None:
        if any(size and not size % self._count for size in course.sizes_copied_out):
            raise NotSpread("it copies its rows into lists or arrays, where any might be coupled")
        self.places |= course.places

    def _require_rows_apart(self, whole: Pass) -> None:
        count, half = self._count, self._count // 2
        for kept, changed in itertools.permutations([range(half), range(half, count)]):
            rows = [
                (self._rows[n] + (n in changed)) % self._arguments.rows_by(self._is_cut) for n in range(count)
            ]
            rows[changed[0]] = rows[changed[-1]]  # or two batches might hold the same rows in another order
            for pair in zip(whole.outputs, self._run(rows).outputs, strict=True):
                for axis in self._axes_with_rows(pair[0]):
                    each = pair[0].shape[axis] // count
                    one, other = (t.narrow(axis, kept[0] * each, len(kept) * each) for t in pair)
                    if not torch.equal(one.nan_to_num(), other.nan_to_num()):
                        raise NotSpread("it couples the rows of a batch")

    def _axes_with_rows(self, output: Tensor) -> list[int]:
        return [axis for axis, n in enumerate(output.shape) if n and not n % self._count]

    def _axes_in(self, forward: Pass) -> list[int]:
        for leaf in forward.leaves:
            if not (isinstance(leaf, torch.Tensor) or leaf is None or is_a_cache(leaf)):
                raise NotSpread(f"it returns a {type(leaf).__name__}, which cannot be joined from parts")
        axes = list(map(self._axes_with_rows, forward.outputs))
        if not all(len(each) == 1 for each in axes) or not axes:
            raise NotSpread("it returns something other than a value for each row, such as a loss")
        return [each[0] for each in axes]

    def _request(self, rows: Sequence[int], kind: Any) -> Request:
        needs = [each.requires_grad for each in self._arguments.tensors]
        return Request(
            kind, 0, (0, 0), self._key, self._modes, self._arguments.taking(rows, self._is_cut), needs
        )

    def _run(self, rows: Sequence[int], kind: Any = "forward") -> Pass:
        return self._without_activations(self._request(rows, kind))

    def _run_as_the_script_would(self, kind: Any) -> Pass:
        """Noting a course turns off some of PyTorch's fast paths, which must not matter."""
        return self._without_activations(self._request(self._rows, kind)._replace(notes_its_course=False))

    def _without_activations(self, request: Request) -> Pass:
        """Gradients stay on, since code may ask whether they are."""
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: None)
        with contextlib.suppress(RuntimeError, TypeError), dropping:  # a call may take a gradient itself
            return run_forward(self._copy.module, request, self._device)
        return run_forward(self._copy.module, request, self._device)

    @contextlib.contextmanager
    def _in_full_precision(self) -> Iterator[None]:
        """Where the arguments allow it."""
        before = self._modes
        if all(each.dtype not in (torch.float16, torch.bfloat16) for each in self._arguments.tensors):
            self._modes = before._replace(autocast=None)
        with modes.without_tensor_float_32(self._device):
            yield
        self._modes = before

    @contextlib.contextmanager
    def _failures_as_causes(self) -> Iterator[None]:
        try:
            yield
        except (NotSpread, torch.OutOfMemoryError):  # the job may be started again with more memory
            raise
        except Exception as error:
            raise NotSpread(f"it fails on a part of the batch ({cause_of(error)})") from None


class _Reductions(internals.TorchDispatchMode):  # type: ignore[misc]
    """Notes the first operation that is given rows, and returns numbers without them."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.first = rows, ""
        self._truths: list[Tensor] = []
        """About all rows. Python may decide by one, which a course shows, but no operation may take it."""

    def __torch_dispatch__(
        self, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        name = operation.__name__.partition(".")[0]
        given, made = (
            [e for e in internals.flatten(side)[0] if isinstance(e, torch.Tensor)]
            for side in ((args, kwargs), result)
        )
        if made and any(each is truth for each in given for truth in self._truths):
            self.first = self.first or "`any` or `all`"
        if made and any(map(self._has_rows, given)) and not any(map(self._has_rows, made)):
            is_harmless = (
                name.startswith(_MAY_FORGET_THE_ROWS) or not made[0].numel() or is_only_choosing_a_kernel()
            )
            self.first = self.first or ("" if is_harmless else f"`{name}`")
            self._truths += made * (name in ("any", "all"))
        return result

    def _has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and not tensor.numel() % self._rows


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _one_leads_to_another(outputs: Sequence[Tensor]) -> bool:
    """A hook on the first would miss the gradient that comes through the second."""
    nodes = {each.grad_fn for each in outputs} - {None}
    seen: set[Any] = set()
    pending = list(nodes) * (len(nodes) > 1)
    while pending:
        earlier = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= earlier
        pending += earlier
    return not seen.isdisjoint(nodes)


def _throwaway_copy(blueprint: Blueprint) -> Copy:
    frozen = sorted(
        (each for each in blueprint.tensors if not each.requires_grad), key=lambda each: each.nbytes
    )
    sizes = itertools.accumulate(each.nbytes for each in frozen)
    shared = {id(each) for each, size in zip(frozen, sizes, strict=True) if size > _CLONED_BYTES}

    def values_of(number: int, _: object) -> Tensor:
        tensor = blueprint.tensors[number]
        values = tensor.detach() if id(tensor) in shared else tensor.detach().clone()
        if tensor.requires_grad and not values.any():  # a gate that starts closed would hide what lies behind
            values.normal_(std=0.05)
        return values

    with modes.keyed(0):
        return copy_from(blueprint.content, values_of)


def _is_close(whole: Tensor, joined: Tensor) -> bool:
    if whole.shape != joined.shape:
        return False
    if not whole.is_floating_point():
        return bool(torch.equal(whole, joined))
    pieces, other_pieces = (each.detach().flatten().split(_COMPARED_AT_ONCE) for each in (whole, joined))
    is_half = whole.dtype in (torch.float16, torch.bfloat16) or any(
        all(torch.equal(each.to(half).to(each.dtype), each) for each in pieces)
        for half in (torch.float16, torch.bfloat16)
    )
    size = difference = 0.0
    for pair in zip(pieces, other_pieces, strict=True):
        one, other = (each.double().nan_to_num(posinf=0, neginf=0) for each in pair)
        size, difference = math.hypot(size, one.norm()), math.hypot(difference, (one - other).norm())
    return difference <= (0.03 if is_half else 1e-3) * size
