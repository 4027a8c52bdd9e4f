"""The second check of a cut: on real rows, the parts must give each gradient that the step itself gives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.frameworks.keras.cutting.cut import Cut, whole_gradients
from elastrain_runtime.frameworks.keras.cutting.tracing import Uncuttable, trace
from elastrain_runtime.frameworks.keras.graphs import Tensor


def try_out(cut: Cut, step: Callable[[Sequence[Tensor]], Any], five_rows: Sequence[Tensor]) -> None:
    """Raises Uncuttable.

    The step is traced anew for these very rows, since Python code can ask for a shape.
    """
    # Each part has its own statistics, so only copies of the same rows agree with their whole.
    batch = [tf.concat([each] * 3, 0) for each in five_rows] if cut.has_statistics else five_rows
    rows = len(batch[0])
    spans = [(0, 5), (5, rows)] if cut.has_statistics else [(0, 2), (2, rows)]
    static = trace(step, [tf.TensorSpec.from_tensor(each) for each in batch])

    given = cut.found_by_the_chief(batch, cut.part_inputs)
    results = []
    for start, stop in spans:
        inputs = [
            v[start:stop] if cut.is_cut_into_rows(t) else v
            for t, v in zip(cut.part_inputs, given, strict=True)
        ]
        results.append(
            cut.part(tf.constant([0, 0, 0, 0, stop - start, rows, 1], tf.int64), inputs, draws=False)
        )
    total = [
        one + other if number < len(cut.sums) else tf.concat([one, other], 0)
        for number, (one, other) in enumerate(zip(*results, strict=True))
    ]
    del results  # each holds a gradient's worth of memory
    found, expected = cut.gradients_from(total), whole_gradients(static, batch)
    if len(found) != len(expected):
        raise Uncuttable("its step takes another course once it knows the size of the batch")
    is_half = any(output.dtype in (tf.float16, tf.bfloat16) for op in static.ops for output in op.outputs)
    _require_the_same(found, expected, tolerance=0.1 if is_half else 0.01)


def _require_the_same(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
    def values_of(gradient: Any) -> Any:
        dense = tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
        return np.nan_to_num(tf.cast(dense, tf.float32).numpy(), posinf=0.0, neginf=0.0)

    sizes = [float(np.abs(values_of(each)).max(initial=0.0)) for each in expected]
    noise = (
        max(sizes) * tolerance**2
    )  # a gradient that is truly zero, as of a bias before BatchNorm, is all noise
    for number, (one, other) in enumerate(zip(map(values_of, found), map(values_of, expected), strict=True)):
        if (
            one.shape != other.shape
            or np.abs(one - other).max(initial=0.0) > tolerance * sizes[number] + noise
        ):
            raise Uncuttable(
                f"in a trial, its parts gave another gradient for a weight of shape {other.shape}"
            )
