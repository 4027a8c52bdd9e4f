"""Traces a step once for batches of any size."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.runtime.frameworks.keras import internals
from elastrain.runtime.frameworks.keras.steps.whole import Step
from elastrain.runtime.frameworks.keras.tf_internals import replaced


def for_any_rows(model: Any, step: Step, first_rows: int) -> Step:
    """Keras weighs each output's loss by the rows that its trace shows: those of the first batch, or else
    1."""

    def stepped(leaves: Sequence[Any]) -> Any:
        def update(original: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
            if sample_weight is None and internals.is_an_outputs_loss(model, metric):
                sample_weight = tf.where(tf.shape(leaves[0])[0] == first_rows, float(first_rows), 1.0)
            return original(metric, values, sample_weight)

        with replaced(keras.metrics.Mean, "update_state", update):
            return step(leaves)

    return stepped


@contextlib.contextmanager
def drawing_nothing() -> Iterator[None]:
    """A step that draws in Python draws once, as it is traced. A second trace has to get the same."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
