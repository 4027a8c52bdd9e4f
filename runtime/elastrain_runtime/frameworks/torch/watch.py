"""Tells, quickly enough for every step, whether anything that some objects lead to has changed."""

import hashlib
import itertools
import operator
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.holders import Holder, is_atom
from elastrain_runtime.core.checkpoints.reach import Reach, Reached, path_of
from elastrain_runtime.frameworks.torch import internals

LONG_CONTAINER = 2000
_SMALL_BYTES = 2**16

_MODULE = holders.attributes()
_BY_LENGTH = Holder(lambda thing: {"length": len(thing)})
_GENERATOR = Holder(lambda generator: {"state": generator.get_state().numpy().tobytes()})


class Watch:
    """Of a tensor it notes the place, and of a long container the length. It follows the script's globals."""

    def __init__(
        self, name: str, root: Any, is_left_out: Callable[[Any], bool] = lambda thing: False
    ) -> None:
        def rule(thing: Any, names: set[str]) -> Holder | None:
            if isinstance(thing, torch.Tensor | torch.dtype | torch.device) or is_left_out(thing):
                return holders.FIXED
            if isinstance(thing, list | dict | set) and len(thing) > LONG_CONTAINER:
                return _BY_LENGTH
            if isinstance(thing, np.ndarray) and thing.nbytes > _SMALL_BYTES:
                return holders.FIXED
            if type(thing).__module__.startswith(("datasets.", "pandas", "pyarrow", "tokenizers")):
                return holders.FIXED
            if isinstance(thing, torch.Generator):
                return _GENERATOR
            return _MODULE if isinstance(thing, torch.nn.Module) else None

        (reach := Reach(rule)).add([(name, root)])
        self._reached = reached = list(reach.by_id.values())
        self.has_iterators = reach.has_iterators
        self.tensors = [each.thing for each in reached if isinstance(each.thing, torch.Tensor)]
        self._dicts = [each for each in reached if _namespace_of(each) is not None]
        self._namespaces: list[Any] = list(map(_namespace_of, self._dicts))
        self._others = [
            each
            for each in reached
            if _namespace_of(each) is None and each.holder is not holders.FIXED and _is_cheap_to_read(each)
        ]
        self._then = self._look()

    def change(self) -> str:
        """The path of something that has changed since the watch was made or `accept`ed, or ""."""
        return re.sub(r"\._(modules|buffers|parameters)\b", "", self._changed_path())

    def _changed_path(self) -> str:
        (lengths, values, others, places), now = self._then, self._look()
        if places != now[3]:
            return "a tensor"
        if lengths != now[0]:
            return next(e.path for e, a, b in zip(self._dicts, lengths, now[0], strict=True) if a != b)
        if not all(map(operator.is_, values, now[1])):
            names = (
                path_of(e.path, key)
                for e, each in zip(self._dicts, self._namespaces, strict=True)
                for key in each
            )
            if differing := [
                name for name, a, b in zip(names, values, now[1], strict=True) if not _is_same(a, b)
            ]:
                return differing[0]
        pairs = zip(self._others, others, now[2], strict=True)
        return next((each.path for each, a, b in pairs if not _is_same(a, b)), "")

    def accept(self) -> bool:
        """Takes the present state as the one to compare with. False if new objects need a new watch."""
        then, self._then = self._then, self._look()
        if then[0] != self._then[0]:
            return False
        pairs = zip(
            itertools.chain(then[1], *then[2]), itertools.chain(self._then[1], *self._then[2]), strict=False
        )
        has_the_same_lengths = list(map(len, then[2])) == list(map(len, self._then[2]))
        return has_the_same_lengths and all(_is_same(a, b) or (is_atom(a) and is_atom(b)) for a, b in pairs)

    def digest(self) -> str:
        """Of the switches and numbers that could change what some code does."""
        kinds = (bool, type(None), int, float)
        values = itertools.chain(self._then[1], *self._then[2])
        texts = (
            repr(each) if type(each) in kinds or _is_a_word(each) else type(each).__name__ for each in values
        )
        return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:16]

    def versions(self) -> list[int]:
        return list(map(internals.version_of, self.tensors))

    def _look(self) -> tuple[list[int], list[Any], list[tuple[Any, ...]], list[Any]]:
        return (
            list(map(len, self._namespaces)),
            list(itertools.chain.from_iterable(map(dict.values, self._namespaces))),
            list(map(_content_of, self._others)),
            [
                (each.data_ptr() if each.layout == torch.strided else 0, each.requires_grad)
                for each in self.tensors
            ],
        )


def _namespace_of(reached: Reached) -> dict[Any, Any] | None:
    if reached.holder is _MODULE:
        namespace: dict[Any, Any] = vars(reached.thing)
        return namespace
    is_whole = type(reached.thing) in (dict, OrderedDict) and reached.holder not in (
        _BY_LENGTH,
        holders.FIXED,
    )
    return reached.thing if is_whole and not reached.holder.goes_by_names else None


def _is_cheap_to_read(reached: Reached) -> bool:
    """A library's object that only its pickle shows may be a tokenizer of megabytes."""
    return not reached.holder.mark or len(pickle.dumps(reached.holder.read(reached.thing))) < 2 * _SMALL_BYTES


def _content_of(reached: Reached) -> tuple[Any, ...]:
    slots = reached.holder.read(reached.thing)
    return (pickle.dumps(slots),) if reached.holder.mark else tuple(slots.values())


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    is_a_value = is_atom(one) or isinstance(one, torch.dtype | torch.device) or hasattr(one, "__self__")
    return type(one) is type(other) and is_a_value and bool(one == other)


def _is_a_word(value: Any) -> bool:
    """A path could be another after a resume."""
    return type(value) is str and value.isidentifier()
