"""How the objects of PyTorch and of its trainers hold state."""

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.holders import Holder, Rule
from elastrain_runtime.frameworks.torch import tensors
from elastrain_runtime.frameworks.torch.tensors import Layout, Tensor

reader_of_variables: contextvars.ContextVar[Callable[[int], Tensor]] = contextvars.ContextVar("reader")

_FIXED = {"PreTrainedTokenizerBase", "ProcessorMixin"}
# A resumed script makes its own, or has them set right as its batches are replayed.
_SERVICES = {
    "AcceleratorState", "GradientState", "PartialState", "ProgressCallback", "TrainerMemoryTracker",
    "ProgressBar", "Timer", "Profiler", "CombinedLoader", "_DataFetcher", "_SignalConnector", "SummaryWriter",
    "WandbLogger", "MLFlowLogger", "CometLogger", "NeptuneLogger", "RemovableHandle",
}  # fmt: skip
_LIBRARIES = {
    "torch", "accelerate", "transformers", "lightning", "lightning_fabric", "pytorch_lightning",
}  # fmt: skip


def _put_flags(tensor: Tensor, flags: tuple[bool, Tensor | None]) -> None:
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad, tensor.grad = flags


def _flags_of(tensor: Tensor) -> tuple[bool, Tensor | None]:
    return tensor.requires_grad, tensor.grad if tensor.is_leaf else None


def _mark_of_flags(tensor: Tensor) -> Any:
    return tensor.requires_grad if _flags_of(tensor)[1] is None else object()


def assign(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if (tensor.shape, tensor.dtype) == (values.shape, values.dtype) and tensors.dense(tensor) is tensor:
            tensor.data.copy_(values)
        else:
            tensor.data = values.to(tensor.device)


@dataclasses.dataclass
class _Values:
    """Those of a tensor that a resumed script has too. They are stored, and not as a view of it."""

    tensor: Tensor


def _put(tensor: Tensor, content: tuple[_Values, Any]) -> None:
    assign(tensor, content[0].tensor)
    _put_flags(tensor, content[1])


# Each evaluation makes these anew.
_ATTRIBUTES = holders.attributes(
    lambda name: name not in ("eval_dataloader", "_eval_dataloaders", "_dataloaders")
)
_WEIGHT = holders.content(_flags_of, _put_flags, _mark_of_flags)
_TENSOR = holders.content(
    lambda tensor: (_Values(tensor.detach()), _flags_of(tensor)),
    _put,
    lambda tensor: (tensors.fingerprints([tensor]), tensor.shape, _mark_of_flags(tensor)),
)
_GENERATOR = dataclasses.replace(
    holders.content(
        lambda generator: generator.get_state().numpy().tobytes(),
        lambda generator, state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda generator: object(),
    ),
    is_generator=True,
)


def rule_with(weights: Collection[int]) -> Rule:
    """`weights` are the ids of the tensors whose values are kept by name."""

    def rule(thing: Any, names: set[str]) -> Holder | None:
        if isinstance(thing, torch.Tensor):
            return _WEIGHT if id(thing) in weights or not tensors.is_plain(thing) else _TENSOR
        if isinstance(thing, torch.Generator):
            return _GENERATOR
        package = str(type(thing).__module__).partition(".")[0]
        if package == "datasets":
            return holders.through("_format_kwargs")  # a transform of the script's may have state
        if package in ("tokenizers", "pyarrow") or isinstance(thing, weakref.ProxyTypes):
            return holders.FIXED
        kinds = {k.__name__ for k in type(thing).__mro__ if str(k.__module__).partition(".")[0] in _LIBRARIES}
        if kinds & _SERVICES:
            return holders.SERVICE
        if kinds & _FIXED or (package == "torch" and not hasattr(thing, "__dict__")):
            return holders.FIXED
        # Their own ways to be pickled would make copies of the model, or leave out what matters.
        is_a_plain_object = hasattr(thing, "__dict__") and not isinstance(thing, dict | list | type)
        return _ATTRIBUTES if kinds and is_a_plain_object else None

    return rule


def rule_for_data(thing: Any, names: set[str]) -> Holder | None:
    """It leaves out all that training changes."""
    is_trained = (
        isinstance(thing, torch.nn.Parameter | torch.optim.Optimizer) or type(thing).__name__ == "Trainer"
    )
    return holders.FIXED if is_trained else rule_with(())(thing, names)


class Variables:
    """The tensors of one checkpoint. They stay outside its pickle, and are written as a stream."""

    def __init__(self, known: Iterable[Any] = ()) -> None:
        """A new tensor that shares its memory with another, or with a `known` one, comes back as a view."""
        self.tensors: list[Tensor] = []
        self._owners = {_memory_of(each): each for each in known if _is_stored(each) and each.numel()}
        self._numbers: dict[int, int] = {}

    def number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def reduced(self, thing: Any) -> Any:
        if isinstance(thing, _Values):
            return _values, (self.number_of(thing.tensor), Layout.of(thing.tensor))
        if not _is_stored(thing):
            return NotImplemented
        flags = isinstance(thing, torch.nn.Parameter), thing.requires_grad and thing.is_leaf
        owner = self._owner_of(thing) if thing.numel() else thing
        if owner is thing:
            return _variable, (self.number_of(thing), Layout.of(thing), *flags)
        layout = Layout.of(thing)._replace(strides=thing.stride())
        return _view, (owner, thing.data_ptr() - owner.data_ptr(), layout, *flags)

    def _owner_of(self, tensor: Tensor) -> Tensor:
        if (memory := _memory_of(tensor)) not in self._owners:
            storage = tensor.untyped_storage()
            fills_it = tensor.nbytes == storage.nbytes() and tensors.dense(tensor) is tensor
            self._owners[memory] = (
                tensor if fills_it else torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            )
        return self._owners[memory]


def _is_stored(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) and tensors.is_plain(thing)


def _memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _values(number: int, layout: Layout) -> _Values:
    return _Values(_variable(number, layout, False, False))


def _variable(number: int, layout: Layout, *flags: bool) -> Tensor:
    values = reader_of_variables.get()(number)
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=values.dtype, device=layout.device)
    return _flagged(tensor.copy_(values), *flags)


def _view(owner: Tensor, bytes_further: int, layout: Layout, *flags: bool) -> Tensor:
    tensor = torch.empty(0, dtype=getattr(torch, layout.dtype), device=owner.device)
    offset = (owner.storage_offset() * owner.itemsize + bytes_further) // tensor.itemsize
    return _flagged(tensor.set_(owner.untyped_storage(), offset, layout.shape, layout.strides), *flags)


def _flagged(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
