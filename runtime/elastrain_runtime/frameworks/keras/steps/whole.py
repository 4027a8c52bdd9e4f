"""A step over the whole batch, exactly as the model wrote it. It runs on the chief alone."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras import randomness, tf_internals
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Layout
from elastrain_runtime.frameworks.keras.steps.sample import Shapes, shapes_of
from elastrain_runtime.frameworks.keras.tensors import tensors_of

Step = Callable[[Sequence[Any]], Any]


def step_of(model: Any, method: str, layout: Layout) -> Step:
    def step(leaves: Sequence[Any]) -> Any:
        with randomness.through_generator():
            return getattr(model, method)(layout.pack(leaves))

    return step


class WholeStep:
    """As in Keras, the first trace is for the first batch's shapes, and a later one leaves open what has
    varied."""

    def __init__(self, step: Step, layout: Layout, jit_compile: bool) -> None:
        self._step, self._layout, self._jit_compile = step, layout, jit_compile
        self._traces: list[tuple[list[Any], Any, tf_internals.Caller]] = []
        self._by_shapes: dict[Shapes, int] = {}

    @property
    def functions(self) -> list[Any]:
        return [function for _, function, _ in self._traces]

    def has_a_trace_for(self, shapes: Shapes) -> bool:
        if shapes not in self._by_shapes:
            for number, (traced, _, _) in reversed(list(enumerate(self._traces))):
                if all(each.is_compatible_with(shape) for each, shape in zip(traced, shapes, strict=True)):
                    self._by_shapes[shapes] = number
        return shapes in self._by_shapes

    def trace(self, shapes: Shapes) -> None:
        if self.has_a_trace_for(shapes):
            return
        traced = list(map(tf.TensorShape, shapes))
        if self._traces:
            pairs = zip(traced, self._traces[-1][0], strict=True)
            traced = [new.most_specific_compatible_shape(old) for new, old in pairs]
        specs = [
            tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(traced, self._layout.specs, strict=True)
        ]
        step = tf.function(lambda *leaves: self._step(leaves), autograph=False, jit_compile=self._jit_compile)
        function = step.get_concrete_function(*specs)
        self._by_shapes[shapes] = len(self._traces)
        self._traces.append((traced, function, tf_internals.caller_of(function)))

    def run(self, batch: Batch) -> Any:
        _, function, call = self._traces[self._by_shapes[shapes_of(batch)]]
        return tf_internals.packed_outputs(function, call(tensors_of(batch.arrays)))
