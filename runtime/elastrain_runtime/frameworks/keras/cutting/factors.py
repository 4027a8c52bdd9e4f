"""Finds the gradients that are cheaper to pass on as their two factors.

A dense layer's gradient is the product of its inputs and the gradient of its outputs. Where the layer is wide
and the batch small, these are far smaller than their product. The parts then hand on their rows of both, and
the commit multiplies once. That spares each part a write of the whole gradient, and the workers its exchange.
"""

import math

import tensorflow as tf

from elastrain_runtime.frameworks.keras.cutting.rows import Roles
from elastrain_runtime.frameworks.keras.cutting.tracing import Traced
from elastrain_runtime.frameworks.keras.graphs import Op

_LEAST_LENGTH = 2**20
"""A shorter gradient stays in the CPU's cache, where a pass over it costs little."""
_MOST_ROWS = 512
"""Every worker makes the whole product. With more rows that takes longer than an exchange."""


def products_left_to_the_commit(traced: Traced, roles: Roles, rows: int) -> set[Op]:
    def is_worth_it(op: Op) -> bool:
        if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
            return False
        shape = op.outputs[0].shape
        if op.inputs[0].name not in roles.with_a_row_for_each or not shape.is_fully_defined():
            return False
        return rows <= _MOST_ROWS and math.prod(shape) >= max(_LEAST_LENGTH, 2 * rows * sum(shape))

    dense = (each.op for each in traced.gradients if not isinstance(each, tf.IndexedSlices))
    return set(filter(is_worth_it, dense))
