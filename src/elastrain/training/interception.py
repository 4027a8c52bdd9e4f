"""Runs a model's own `train_step`, and takes the gradients where it would apply them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from elastrain.training import loss_terms, randomness
from elastrain.training.internals import replaced


class Unsplittable(Exception):
    """Parts of a batch would not add up to the whole. The message says why, as a clause."""


@dataclass(frozen=True)
class Intercepted:
    gradients: list[Any]
    """One for each target: a tensor, IndexedSlices, or None."""
    targets: list[Any] | None
    logs: dict[str, Any]
    divisors: list[Any]


def run_intercepted(
    model: Any, data: Any, share: Any, totals: Any, in_place_of_update: Callable[[], None] = lambda: None
) -> Intercepted:
    optimizer = model.optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise Unsplittable("the model has no Keras optimizer")
    from_tape: list[Any] = []
    calls: list[tuple[list[Any], list[Any] | None]] = []

    def gradient(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        gradients = original(*args, **kwargs)
        from_tape.extend(tf.nest.flatten(gradients))
        return gradients

    def apply(
        original: object, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None
    ) -> None:
        targets = None if trainable_variables is None else list(trainable_variables)
        if not optimizer.built and targets is not None:
            with keras.name_scope(optimizer.name):
                optimizer.build(targets)
            optimizer.built = True
        calls.append((list(grads), targets))
        in_place_of_update()

    with (
        replaced(tf.GradientTape, "gradient", gradient),
        replaced(optimizer, "apply", apply),
        randomness.through_generator(),
        loss_terms.weighed(share, totals) as divisors,
        _inlined_functions(),
    ):
        logs = model.train_step(data)

    if len(calls) != 1:
        raise Unsplittable(f"its train_step updates through model.optimizer {len(calls)} times, not once")
    gradients, targets = calls[0]
    # Clipping by hand, say, may do nothing at first, so no trial on a few rows would reveal it.
    if not {id(each) for each in gradients if each is not None} <= set(map(id, from_tape)):
        raise Unsplittable("its train_step alters the gradients before it applies them")
    if not isinstance(logs, dict):
        raise Unsplittable("its train_step does not return a dictionary")
    return Intercepted(
        gradients, targets, {name: tf.convert_to_tensor(log) for name, log in logs.items()}, divisors
    )


@contextlib.contextmanager
def _inlined_functions() -> Iterator[None]:
    """A `train_step` that is itself a tf.function would keep its gradients in a graph of its own."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
