"""A validation step in two halves: what any worker can find from the weights, and what changes state."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from elastrain_runtime.core.link import Array
from elastrain_runtime.frameworks.keras import graphs, tf_internals
from elastrain_runtime.frameworks.keras.cutting.part import Replay
from elastrain_runtime.frameworks.keras.cutting.tracing import Traced, Uncuttable
from elastrain_runtime.frameworks.keras.graphs import Op, Tensor
from elastrain_runtime.frameworks.keras.tensors import tensors_of


class Measuring:
    def __init__(self, traced: Traced) -> None:
        """Raises Uncuttable."""
        self.traced = traced
        effects = [op for op in traced.ops if graphs.effects_of(op) - graphs.CHECKS]
        written = {each.op for op in effects for each in tf_internals.written_handles(op)}
        of_batch, self._stateful = {each.op for each in traced.arguments}, {*effects, *written}
        for op in traced.ops:
            for marked in (of_batch, self._stateful):
                if any(each in marked for each in graphs.producers(op)):
                    marked.add(op)
        self._measuring = of_batch - self._stateful
        checks = [op for op in traced.ops if op.type in graphs.CHECKS]
        roots = [*effects, *(each.op for each in traced.function.outputs), *checks]
        self._adding = graphs.ancestors(
            [op for op in roots if op not in self._measuring],
            lambda op: [each for each in graphs.producers(op) if each not in self._measuring],
        )
        needed = [*(each for op in self._adding for each in op.inputs), *traced.function.outputs]
        self._measured = list({each.name: each for each in needed if each.op in self._measuring}.values())
        if any(each.dtype in (tf.variant, tf.resource) for each in self._measured):
            raise Uncuttable("a list passes into its metrics")

        def measure(*batch: Tensor) -> list[Tensor]:
            fed = {each.name: value for each, value in zip(traced.arguments, batch, strict=True)}
            return Replay(traced, fed, tf.zeros(2, tf.int64)).get(self._measured, checks_of_the_batch)

        checks_of_the_batch = [op for op in checks if op in self._measuring]
        self.measure = _traced(measure, traced.arguments)
        self._add = tf_internals.caller_of(_traced(self._added, self._measured))

    def add(self, measured: Sequence[Array]) -> Any:
        """Returns the logs."""
        return tf_internals.packed_outputs(self.traced.function, self._add(tensors_of(measured)))

    def _added(self, *measured: Tensor) -> list[Tensor]:
        made = {each.name: value for each, value in zip(self._measured, measured, strict=True)}
        for op in self._adding:
            made |= {each.name: value for each, value in zip(op.outputs, self._made(op, made), strict=True)}
        return [made[each.name] for each in self.traced.function.outputs]

    def _made(self, op: Op, made: dict[str, Tensor]) -> list[Tensor]:
        if op in self.traced.captures:
            return [self.traced.captures[op]]
        return graphs.made_again(op, [made[each.name] for each in op.inputs])


def _traced(function: Any, like: Sequence[Tensor]) -> Any:
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in like]
    return tf.function(function, autograph=False).get_concrete_function(*specs)
