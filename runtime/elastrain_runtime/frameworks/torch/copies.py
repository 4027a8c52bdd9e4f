"""A module as a pickle without its tensors, from which every worker, the chief too, makes a copy to run.

So all of them run the same thing, and no part can change the script's own objects.
"""

import contextvars
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from elastrain_runtime.data.pickling import Pickled, modules_of_the_script, unpickled
from elastrain_runtime.frameworks.torch import tensors
from elastrain_runtime.frameworks.torch.tensors import Layout, Tensor

_tensors_of_the_copy: contextvars.ContextVar[Sequence[Tensor]] = contextvars.ContextVar("tensors")


class NotSpread(Exception):
    """This call has to run whole. The message says why, as a clause."""


class Absent:
    """It stands for what cannot leave the chief, and raises at any use."""

    def __init__(self, sentence: str) -> None:
        self.__dict__["_sentence"] = sentence

    def __reduce__(self) -> Any:
        return Absent, (self.__dict__["_sentence"],)

    def _refuse(self, *arguments: object) -> NoReturn:
        raise AttributeError(self.__dict__["_sentence"])

    __getattr__ = __setattr__ = __call__ = __getitem__ = __len__ = _refuse


class Described(NamedTuple):
    layout: Layout
    is_parameter: bool
    requires_grad: bool

    def made_of(self, values: Tensor) -> Tensor:
        if self.is_parameter:
            return torch.nn.Parameter(values, self.requires_grad)
        return values.detach().requires_grad_(self.requires_grad)


def stays_on_the_chief(thing: Any) -> bool:
    """A trainer, and metrics, which change at each step."""
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    is_a_trainer = type(thing).__name__ in ("Trainer", "Accelerator") and not isinstance(
        thing, torch.nn.Module
    )
    return "torchmetrics" in packages or (is_a_trainer and packages - {"builtins", "__main__"} != set())


class Blueprint:
    def __init__(self, module: Any) -> None:
        """Raises NotSpread."""
        self.tensors: list[Tensor] = []
        """The script's own."""
        try:
            pickled = Pickled(module, self._reduced, modules_of_the_script())
        except NotSpread:
            raise
        except Exception as error:
            raise NotSpread(f"it cannot be pickled ({type(error).__name__}: {str(error)[:200]})") from None
        self.described = [
            Described(Layout.of(each), isinstance(each, torch.nn.Parameter), each.requires_grad)
            for each in self.tensors
        ]
        self.content = pickle.dumps((pickled.stream, pickled.arrays, pickled.generators, self.described))

    def _reduced(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            if not tensors.is_plain(thing):
                raise NotSpread(f"it holds a {type(thing).__name__} that is not an ordinary dense tensor")
            self.tensors.append(thing)
            return _tensor, (len(self.tensors) - 1,)
        if stays_on_the_chief(thing):
            return Absent, (f"it uses its {type(thing).__name__}, which stays on the chief",)
        if type(thing).__name__ == "ConvertOutputsToFp32":  # Accelerate's, which refuses to be pickled
            return type(thing), (thing.model_forward,)
        if isinstance(thing, torch.nn.Module) and vars(thing).get("_trainer") is not None:
            return object.__new__, (type(thing),), vars(thing)  # Lightning would put None in its place
        return NotImplemented


class Copy(NamedTuple):
    module: Any
    tensors: list[Tensor]


def copy_from(content: bytes, values_of: Callable[[int, Described], Tensor]) -> Copy:
    stream, arrays, generators, described = pickle.loads(content)
    made = [each.made_of(values_of(number, each)) for number, each in enumerate(described)]
    return _copy_with(made, stream, arrays, generators)


def attached_copy(blueprint: Blueprint) -> Copy:
    """Its gradients flow to the script's own weights."""
    return _copy_with(
        [each.view_as(each) for each in blueprint.tensors], *pickle.loads(blueprint.content)[:3]
    )


def _copy_with(made: list[Tensor], stream: bytes, arrays: Sequence[Any], generators: Sequence[Any]) -> Copy:
    token = _tensors_of_the_copy.set(made)
    try:
        return Copy(unpickled(stream, arrays, generators), made)
    finally:
        _tensors_of_the_copy.reset(token)


def _tensor(number: int) -> Tensor:
    return _tensors_of_the_copy.get()[number]
