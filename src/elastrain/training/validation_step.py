"""The model's own `test_step` on whole batches. If it only adds to metrics, any worker can take one."""

from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.training import graphs, internals, randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.engine import Vector
from elastrain.training.gradient_layout import flatten, unflatten
from elastrain.training.variables import distinct


class ValidationStep:
    def __init__(self, model: Any, layout: Layout, jit_compile: bool, metrics_add_up: bool) -> None:
        def step(leaves: Any) -> Any:
            with randomness.through_generator():
                return model.test_step(layout.pack(leaves))

        self._model = model
        self._step = graphs.trace_step(model, step, [layout.specs], jit_compile)
        self._metrics = internals.captured_variables(self._step)[1]
        self.functions = [self._step]
        self.can_be_spread = (
            metrics_add_up
            and not internals.has_own_step(model, "test_step")
            and not distinct(self._metrics, without=model.metrics_variables)
        )
        if self.can_be_spread:
            length = sum(metric.shape.num_elements() for metric in self._metrics)
            self._measure = tf.function(self._measured, autograph=False).get_concrete_function(layout.specs)
            self._add = tf.function(self._added, autograph=False).get_concrete_function(
                tf.TensorSpec([length], tf.float64)
            )

    def run(self, batch: Batch) -> Any:
        """By the same arithmetic as when another worker measures the batch."""
        return (
            self.add(self.measure(batch))
            if self.can_be_spread
            else internals.call_flat(self._step, batch.tensors())
        )

    def measure(self, batch: Batch) -> Vector:
        """What the batch adds to the metrics' state. Nothing is changed."""
        return np.asarray(internals.call_flat(self._measure, batch.tensors()))

    def add(self, measured: Vector) -> Any:
        return internals.call_flat(self._add, [tf.constant(measured)])

    def _measured(self, leaves: Any) -> Any:
        before = [metric.read_value() for metric in self._metrics]
        for metric in self._metrics:
            metric.assign(tf.zeros(metric.shape, metric.dtype))
        self._step(leaves)
        measured = flatten([metric.read_value() for metric in self._metrics], tf.float64)
        for metric, value in zip(self._metrics, before, strict=True):
            metric.assign(value)
        return measured

    def _added(self, measured: Any) -> Any:
        for metric, piece in zip(self._metrics, unflatten(measured, self._metrics), strict=True):
            metric.assign_add(piece)
        return self._model.get_metrics_result()
