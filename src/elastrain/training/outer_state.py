"""What a callback changes outside itself, as in `LambdaCallback(lambda epoch, logs: losses.append(...))`.

Its code also reaches much that it only reads, such as the data. So only what differs from the start is kept.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.training import plain_values
from elastrain.training.outer_names import outer_names
from elastrain.training.plain_values import NotPlain
from elastrain.training.variables import distinct

# A value that is larger at the start is taken for input, until it is assigned anew or its length changes.
_MAX_ITEMS = 10_000
_BYTES_AN_ITEM = 100

_NOT_PLAIN = object()


class OuterState:
    def __init__(self, callback: Any) -> None:
        model = callback.model
        self._kept_anyway = (
            [*model.variables, *model.metrics_variables] if isinstance(model, keras.Model) else []
        )
        self._names = outer_names(callback)
        self._at_start = {path: name.get() for path, name in self._names.items()}
        self._large = {path for path, value in self._at_start.items() if _is_large(value)}
        self._marks = {path: self._mark(path, value) for path, value in self._at_start.items()}

    def capture(
        self, encode: Callable[[Any], Any], cannot_keep: Callable[[str, Any], None]
    ) -> dict[str, Any]:
        state = {}
        for path, name in self._names.items():
            value = name.get()
            assigned = value is not self._at_start[path]
            if assigned or self._mark(path, value) != self._marks[path]:
                try:
                    state[path] = {"assigned": assigned, "value": encode(value)}
                except NotPlain:
                    cannot_keep(path, value)
            elif self._marks[path] is _NOT_PLAIN and _may_change_unseen(value):
                cannot_keep(path, value)
        return state

    def restore(
        self,
        state: dict[str, Any],
        decode: Callable[[Any, Any], Any],
        cannot_keep: Callable[[str, Any], None],
    ) -> None:
        for path in state.keys() & self._names.keys():
            present = self._names[path].get()
            try:
                value = decode(state[path]["value"], present)
            except NotPlain:
                cannot_keep(path, present)
                continue
            if state[path]["assigned"] and present is self._at_start[path]:
                self._names[path].set(value)
            elif isinstance(present, np.ndarray) and not state[path]["assigned"]:
                present[...] = value
            else:
                self._names[path].set(plain_values.in_place_of(present, value))

    def _mark(self, path: str, value: Any) -> object:
        """It differs if the value has been changed in place."""
        if isinstance(value, keras.Layer | keras.Metric | keras.Variable | tf.Variable):
            variables = getattr(value, "variables", [value])
            if not distinct(variables, without=self._kept_anyway):
                return None
        if path in self._large and isinstance(value, Sized):
            return len(value)
        try:
            return repr(plain_values.encode(value, lambda content: hashlib.sha256(content).hexdigest(), "\0"))
        except NotPlain:
            return (_NOT_PLAIN, len(value)) if isinstance(value, list | dict | set | deque) else _NOT_PLAIN


def _may_change_unseen(value: Any) -> bool:
    if isinstance(value, keras.callbacks.Callback) or hasattr(value, "fileno"):  # these are kept otherwise
        return False
    return isinstance(value, Iterator) or type(value).__module__ == "__main__"


def _is_large(value: Any) -> bool:
    pending, items = [value], 0
    while pending and items <= _MAX_ITEMS:
        item = pending.pop()
        items += 1
        if isinstance(item, np.ndarray):
            items += item.nbytes // _BYTES_AN_ITEM
        elif isinstance(item, tf.Tensor):
            items += (item.shape.num_elements() or 0) * item.dtype.size // _BYTES_AN_ITEM
        elif isinstance(item, list | tuple | set | frozenset | deque | dict):
            pending += itertools.islice(item.values() if isinstance(item, dict) else item, _MAX_ITEMS + 1)
    return items > _MAX_ITEMS
