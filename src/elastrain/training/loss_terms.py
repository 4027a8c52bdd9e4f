"""Divides each loss term by the whole batch's divisor, so that the parts add up to Keras's own gradient.

A part's whole result is later multiplied by its share of the rows. That is right for a mean over rows and for
a regularizer. A sum, a mean over unmasked elements and a mean over weights are corrected here.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from elastrain.training.internals import loss_module, replaced


@contextlib.contextmanager
def weighed(share: Any, totals: Any) -> Iterator[list[Any]]:
    """Yields this part's divisors, as they arise. `totals` are their sums over all parts."""
    divisors: list[Any] = []

    def reduce(
        original: Callable[..., Any],
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Any:
        loss = original(values, sample_weight, mask, reduction, dtype)
        if reduction in (None, "none") or tuple(values.shape) == ():
            return loss
        if reduction == "sum":
            return loss * tf.cast(1 / share, loss.dtype)
        if reduction == "mean_with_sample_weight":
            counted = loss_module.apply_mask(sample_weight, mask, loss.dtype, reduction)
        else:
            counted = mask
        if counted is None:
            return loss
        divisors.append(tf.stop_gradient(tf.reduce_sum(tf.cast(counted, tf.float64))))
        return loss * tf.cast(
            tf.math.divide_no_nan(divisors[-1], totals[len(divisors) - 1]) / share, loss.dtype
        )

    with replaced(loss_module, "reduce_weighted_values", reduce):
        yield divisors
