"""Traces a step once for batches of any size."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.core.checkpoints.python_state import undoing_changes
from elastrain_runtime.data.generators import global_generators
from elastrain_runtime.frameworks.keras import internals
from elastrain_runtime.frameworks.keras.cutting.tracing import Uncuttable
from elastrain_runtime.frameworks.keras.holders import holder_of
from elastrain_runtime.frameworks.keras.steps.whole import Step
from elastrain_runtime.frameworks.keras.tf_internals import replaced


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
def leaving_no_mark(model: Any) -> Iterator[None]:
    """For a trace that plain Keras would not make. Raises Uncuttable if no two traces would be alike."""
    with undoing_changes(
        [("model", model), ("a random generator", tuple(global_generators()))], holder_of
    ) as changed:
        yield
    if changed:
        raise Uncuttable(
            f"its Python code changes {changed[0].partition('[')[0]} each time that it is traced"
        )
