"""A model's variables, and which of them a callback has written."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.core.link import Array
from elastrain_runtime.frameworks.keras import tf_internals

_BITS_OF_SIZE = {2: tf.int16, 4: tf.int32, 8: tf.int64}
_LARGE_BYTES = 2**17


def distinct(variables: Iterable[Any], without: Iterable[Any] = ()) -> list[Any]:
    """TensorFlow's variables for these, each once and in order."""

    def by_identity(some: Iterable[Any]) -> dict[int, Any]:
        values = (each.value if isinstance(each, keras.Variable) else each for each in some)
        return {id(value): value for value in values}

    left_out = by_identity(without)
    return [
        value
        for key, value in by_identity(variables).items()
        if key not in left_out and value.dtype != tf.string
    ]


def optimizer_variables(model: Any) -> list[Any]:
    return list(getattr(model.optimizer, "variables", []))


def weights_sha256(model: Any) -> str:
    """Over the bytes of the weights and then of the optimizer's variables, in Keras's order."""
    hasher = hashlib.sha256()
    for variable in distinct([*model.weights, *optimizer_variables(model)]):
        hasher.update(bytes_of_tensor(variable.read_value()).data)
    return hasher.hexdigest()


def bytes_of_tensor(value: Any) -> Array:
    return (
        np.ascontiguousarray(value.numpy() if value.dtype == tf.bfloat16 else value)
        .reshape(-1)
        .view(np.uint8)
    )


class Variables:
    def __init__(self, variables: Sequence[Any]) -> None:
        self.variables = list(variables)
        self._sizes = [variable.dtype.size * variable.shape.num_elements() for variable in variables]
        self._large_on_host = [
            index
            for index, variable in enumerate(variables)
            if self._sizes[index] >= _LARGE_BYTES
            and variable.dtype != tf.bfloat16
            and "CPU" in variable.device
        ]
        self._others = sorted(set(range(len(variables))) - set(self._large_on_host))
        self._read: Any = None
        self._compare: Any = None

    def snapshot(self) -> list[Any]:
        """It copies nothing until a variable is next written."""
        if self._read is None:
            read = tf.function(
                lambda: [variable.read_value() for variable in self.variables], autograph=False
            )
            self._read = tf_internals.caller_of(read.get_concrete_function())
        return list(self._read([]))

    def changed_since(self, snapshot: Sequence[Any]) -> list[int]:
        others = [snapshot[index] for index in self._others]
        if self._compare is None:
            specs = [tf.TensorSpec(value.shape, value.dtype) for value in others]
            compare = tf.function(self._differences, autograph=False).get_concrete_function(specs)
            self._compare = tf_internals.caller_of(compare)
        changed = [self._others[at] for at in np.flatnonzero(self._compare(others)[0])]
        present = self.snapshot() if self._large_on_host else []
        for index in self._large_on_host:
            # A write while a snapshot lives goes to new memory, so the same address means the same bytes.
            now, then = bytes_of_tensor(present[index]), bytes_of_tensor(snapshot[index])
            if now.ctypes.data != then.ctypes.data and not np.array_equal(now, then):
                changed.append(index)
        return sorted(changed)

    def warm_up(self) -> None:
        """The first snapshot and the first comparison are slow."""
        if self._compare is None:
            self.changed_since(self.snapshot())

    def _differences(self, others: Sequence[Any]) -> Any:
        def bits(value: Any) -> Any:
            return tf.bitcast(value, _BITS_OF_SIZE[value.dtype.size]) if value.dtype.is_floating else value

        pairs = zip((self.variables[index] for index in self._others), others, strict=True)
        return tf.stack([False, *(tf.reduce_any(bits(v.read_value()) != bits(old)) for v, old in pairs)])[1:]
