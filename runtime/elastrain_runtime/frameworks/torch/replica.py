"""What every worker does with a part: run a copy of a module forward, backward, or both."""

import contextlib
import functools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from elastrain_runtime.core import machine
from elastrain_runtime.core.errors import Declined, cause_of
from elastrain_runtime.core.link import Array
from elastrain_runtime.core.replica import Recipe, Result, Total
from elastrain_runtime.frameworks.torch import internals, modes, tensors
from elastrain_runtime.frameworks.torch.copies import Copy, Described, copy_from
from elastrain_runtime.frameworks.torch.courses import Course, noting_the_course
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.tensors import Tensor, TorchVectors
from elastrain_runtime.frameworks.torch.watch import Watch

LOADER = f"{__name__}:load"


class Request(NamedTuple):
    """One part."""

    kind: Literal["forward", "backward", "loss"]
    """`loss` is both passes at once, for a module that returns its loss."""
    blueprint: int
    """The index of its variable."""
    name: tuple[int, int]
    """The numbers of the call and of the part."""
    key: int
    modes: Modes
    arguments: Any
    """Positional and named, in plain containers."""
    needs_gradient: list[bool]
    """For each tensor among them."""
    gradients: Sequence[Tensor | None] = ()
    """Of the outputs."""
    awaited: frozenset[int] = frozenset()
    """The calls whose backward pass may still come."""
    notes_its_course: bool = True
    """Needless where the part is a whole batch of the script's."""


class Answer(NamedTuple):
    tensors: list[Tensor | None]
    """Forward, the outputs. Backward, the gradients of the arguments."""
    flags: list[bool]
    """Forward, which outputs have a gradient. Backward, which weights have got one."""
    statistics: Tensor | None = None
    """The running statistics of the norms, end to end."""
    change: str = ""
    """The path of what the part has changed in its copy of the module. The call then has to run whole."""


class WatchedCopy:
    def __init__(self, copy: Copy) -> None:
        self.module, self.tensors = copy
        self.watch = Watch("self", self.module)


@dataclass
class Pass:
    """A forward pass, with its graph."""

    inputs: list[Tensor]
    leaves: list[Any]
    """Of the output."""
    structure: Any
    statistics: Tensor | None
    has_drawn: bool
    has_drawn_outside_pytorch: bool
    course: Course

    @property
    def outputs(self) -> list[Tensor]:
        return [each for each in self.leaves if isinstance(each, torch.Tensor)]


def run_forward(module: Any, request: Request, device: str, *, as_leaves: bool = True) -> Pass:
    leaves, structure = internals.flatten(request.arguments)
    needs = iter(request.needs_gradient)
    if as_leaves:
        leaves = [
            e.detach().requires_grad_(next(needs)) if isinstance(e, torch.Tensor) else e for e in leaves
        ]
    args, kwargs = internals.unflatten(leaves, structure)
    with modes.keyed(request.key), request.modes.autocasting(device), torch.enable_grad():
        before = modes.generator_states() if request.name[1] == 0 else []
        with _own_statistics(module) as statistics:
            call = functools.partial(module, *args, **kwargs)
            output, course = noting_the_course(call) if request.notes_its_course else (call(), Course())
        after = before and modes.generator_states()
    if request.kind == "loss":
        output = output["loss"] if isinstance(output, dict) else output[0]
    joined = torch.cat([each.reshape(-1).double() for each in statistics]) if statistics else None
    inputs = [each for each in leaves if isinstance(each, torch.Tensor)]
    leaves, structure = internals.flatten(output)
    has_drawn_outside_pytorch = before[: modes.OTHERS] != after[: modes.OTHERS]
    return Pass(inputs, leaves, structure, joined, before != after, has_drawn_outside_pytorch, course)


def statistics_of(module: Any) -> list[tuple[dict[str, Tensor], str]]:
    """Each as its norm's buffers, and its name there."""
    every = map(internals.buffers_of, internals.norms_with_statistics(module))
    return [(buffers, name) for buffers in every for name, value in buffers.items() if value is not None]


@contextlib.contextmanager
def _own_statistics(module: Any) -> Iterator[list[Tensor]]:
    places = statistics_of(module)
    shared = [buffers[name] for buffers, name in places]
    own = [each.clone() for each in shared]
    for (buffers, name), value in zip(places, own, strict=True):
        buffers[name] = value
    try:
        yield own
    finally:
        for (buffers, name), value in zip(places, shared, strict=True):
            buffers[name] = value


class Replica:
    """Its variables are blueprints and the bytes of tensors. The chief's has the script's own memory."""

    def __init__(self, device: str) -> None:
        self.device, self.vectors = device, TorchVectors(device)
        self.passes: dict[tuple[int, int], Pass] = {}

    def copy_of(self, index: int) -> WatchedCopy:
        raise NotImplementedError

    def discard_copy(self, index: int) -> None:
        raise NotImplementedError

    def compute(self, inputs: Sequence[Any]) -> Result:
        request: Request = tensors.unpacked(inputs[0])
        self.passes = {name: each for name, each in self.passes.items() if name[0] in request.awaited}
        copy = self.copy_of(request.blueprint)
        self._set_up_for(request)
        with modes.strictly():
            # After a resize, the forward pass may have been another worker's.
            forward = self.passes.pop(request.name, None) or run_forward(copy.module, request, self.device)
            self._look_at(forward, request)
            if change := "" if request.kind == "backward" else copy.watch.change():
                self.discard_copy(request.blueprint)  # or the next part would depend on where this one ran
            if request.kind == "forward":
                self.passes[request.name] = forward
                flags = [each.requires_grad for each in forward.outputs]
                outputs = [each.detach() for each in forward.outputs]
                answer = Answer(outputs, flags, forward.statistics, change)
                return Result([], [answer, forward.course], remarks=1)
            sums, flags = self._backward(copy, forward, request)
        if request.kind == "loss":
            answer = Answer([forward.outputs[0].detach()], flags, change=change)
            return Result(sums, [answer, forward.course], remarks=1)
        return Result(sums, [Answer([each.grad for each in forward.inputs], flags)])

    def forget_passes_of(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.passes.pop(request.name, None)

    def _backward(
        self, copy: WatchedCopy, forward: Pass, request: Request
    ) -> tuple[list[Tensor], list[bool]]:
        """By `backward`, since reentrant activation checkpointing fails under `grad`."""
        weights = [each for each in copy.tensors if each.requires_grad]
        pairs = [
            (o, g)
            for o, g in zip(forward.outputs, request.gradients, strict=True)
            if g is not None and o.requires_grad
        ]
        try:
            with modes.keyed(request.key + 1), torch.autocast(self.device, enabled=False):
                if pairs:
                    torch.autograd.backward(*zip(*pairs, strict=True))
            found = [each.grad for each in weights]
        finally:
            for each in weights:
                each.grad = None
        return list(map(_as_a_sum, weights, found)), [each is not None for each in found]

    def _set_up_for(self, request: Request) -> None:
        pass

    def _look_at(self, forward: Pass, request: Request) -> None:
        pass

    def commit(self, total: Total, inputs: Sequence[Array]) -> Total:
        return total

    def learn_to_measure(self, recipe: Recipe) -> None:
        raise NotImplementedError("validation runs on the chief")

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError("validation runs on the chief")


def _as_a_sum(weight: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros(weight.numel(), dtype=weight.dtype, device=weight.device)
    return tensors.flat(
        gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
    )


class AddedReplica(Replica):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._values: dict[int, Tensor] = {}
        self._copies: dict[int, tuple[WatchedCopy, list[int]]] = {}
        self._modes: Modes | None = None

    @property
    def variable_count(self) -> int:
        return max(self._values, default=-1) + 1

    def read(self, index: int) -> Array:
        return tensors.array_of(self._values[index])

    def write(self, index: int, value: Array) -> None:
        self._copies.pop(index, None)
        self.update(index, self.vectors.from_host(value, (len(value), "uint8")))

    def update(self, index: int, value: Tensor) -> None:
        """In place and unseen by autograd, since copies and their graphs refer to this memory."""
        if index in self._values and len(self._values[index]) == len(value):
            self._values[index].data.copy_(value)
            return
        self._values[index] = value.clone()
        self._copies = {at: each for at, each in self._copies.items() if index not in each[1]}

    def discard_copy(self, index: int) -> None:
        del self._copies[index]

    def copy_of(self, index: int) -> WatchedCopy:
        if index not in self._copies:
            content, indexes = pickle.loads(self.read(index).data)

            def values_of(number: int, described: Described) -> Tensor:
                return described.layout.over(self._values[indexes[number]]).to(described.layout.device)

            self._copies[index] = WatchedCopy(copy_from(content, values_of)), indexes
        return self._copies[index][0]

    def _set_up_for(self, request: Request) -> None:
        if request.modes != self._modes:
            request.modes.adopt()
            self._modes = request.modes


def load(recipe: Recipe) -> AddedReplica:
    """Raises Declined. It imports what the first module needs, or the others would wait for that."""
    device = recipe.fields["device"]
    try:
        torch.ones(8, 8, device=device, requires_grad=True).square().sum().backward(
            torch.ones((), device=device)
        )
        copy_from(bytes(recipe.arrays[0]), _stand_in)
    except Exception as error:
        raise Declined(f"an added worker cannot load the model ({cause_of(error)})") from None
    machine.require_the_chiefs(modes.setting(device), recipe.fields["setting"])
    return AddedReplica(device)


def _stand_in(number: int, described: Described) -> Tensor:
    return torch.empty(described.layout.shape, dtype=getattr(torch, described.layout.dtype), device="meta")
