"""Tries a few rows whole and in parts, before training, to see that parts keep the step's meaning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.training import randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.interception import Unsplittable, run_intercepted
from elastrain.training.internals import all_layers, replaced
from elastrain.training.split_step import ROW, SCALAR, SplitStep, flatten, unflatten
from elastrain.training.tree_sum import Vector
from elastrain.training.variables import Variables

_ROWS = 11


@dataclass(frozen=True)
class _Whole:
    gradients: Vector
    state_change: Vector
    metrics_before: Vector
    metrics_after: Vector
    results: dict[str, Any]
    logs: dict[str, Any]


def probe(model: Any, step: SplitStep, layout: Layout, sample: Batch, variables: Variables) -> None:
    """Raises Unsplittable, or else tells `step` how its metrics and logs merge. The model is unchanged."""
    batch = sample.every(max(len(sample) // _ROWS, 1), _ROWS)
    cut = max(len(batch) // 3, 1)  # unlike sizes tell a mean over parts from a mean over rows
    spans = [(start, stop) for start, stop in [(0, cut), (cut, len(batch))] if start < stop]
    tolerance = 5e-2 if any("16" in str(layer.compute_dtype) for layer in all_layers(model)) else 1e-3
    trial = _trace_with_independent_rows(model, layout)
    before = variables.snapshot()
    try:
        vector, reports = _in_parts(trial, step, batch, spans)
        whole = _whole(trial, model, step, batch)
        if not _close(vector[: len(whole.gradients)], whole.gradients, tolerance):
            raise Unsplittable("its loss or its model couples the rows of a batch")
        if not _close(vector[len(whole.gradients) :], whole.state_change, tolerance):
            raise Unsplittable("its step changes state in a way that parts do not add up to")
        _learn_merging(step, reports, whole, tolerance)
        _check_merged(model, step, step.merge(reports, spans), whole, tolerance)
    finally:
        variables.restore(before)


def _trace_with_independent_rows(model: Any, layout: Layout) -> Any:
    """Like all data-parallel training, BatchNorm sees one part at a time, and each part has its own draws.

    It is traced, not run eagerly, since Keras weighs some metrics otherwise where it knows the batch size.
    """

    def as_in_inference(
        call: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        return call(layer, inputs, training=False, mask=mask)

    def trial(leaves: Any, share: Any, totals: Any, update: Any) -> tuple[list[Any], dict[str, Any]]:
        def move_weights() -> None:
            for weight in model.trainable_weights:
                weight.assign_add(tf.fill(weight.shape, tf.cast(update, weight.dtype)))

        found = run_intercepted(model, layout.pack(leaves), share, totals, move_weights)
        return [each for each in found.gradients if each is not None], found.logs

    with replaced(keras.layers.BatchNormalization, "call", as_in_inference), randomness.held_constant():
        return tf.function(trial, autograph=False).get_concrete_function(layout.specs, SCALAR, ROW, SCALAR)


def _in_parts(
    trial: Any, step: SplitStep, batch: Batch, spans: Sequence[tuple[int, int]]
) -> tuple[Vector, Vector]:
    totals = step.totals(batch, spans)
    results = [
        step.part(
            lambda *arguments: trial(*arguments, tf.constant(0.0, tf.float64)),
            batch.tensors(start, stop),
            step.knobs(0, (stop - start) / len(batch), totals),
        )
        for start, stop in spans
    ]
    return np.sum([vector for vector, _ in results], axis=0), np.array([report for _, report in results])


def _whole(trial: Any, model: Any, step: SplitStep, batch: Batch) -> _Whole:
    """Here the weights move where they would be updated, which exposes a step that reads them afterwards."""
    model.reset_metrics()
    state, metrics = _values(step.state), _values(step.metrics)
    one, totals = tf.constant(1.0, tf.float64), tf.constant(step.totals(batch, [(0, len(batch))]))
    gradients, logs = trial(batch.tensors(0, len(batch)), one, totals, one / 4)
    flat = np.array(flatten(gradients, tf.float64))
    return _Whole(
        flat, _values(step.state) - state, metrics, _values(step.metrics), model.get_metrics_result(), logs
    )


def _learn_merging(step: SplitStep, reports: Vector, whole: _Whole, tolerance: float) -> None:
    """A metric that is given each row adds up. One that is given a batch's mean has to be averaged."""
    added, expected = reports.sum(axis=0), whole.metrics_after - whole.metrics_before
    for entries in _entries_by_metric(step.metrics):
        step.averaged[entries] = not _close(added[entries], expected[entries], tolerance)
    step.plain_logs = {
        name for name, log in whole.logs.items() if not _close(log, whole.results.get(name, math.nan), 1e-6)
    }


def _check_merged(model: Any, step: SplitStep, merged: Vector, whole: _Whole, tolerance: float) -> None:
    merged[: step.metrics_length] += whole.metrics_before
    pieces = iter(unflatten(tf.constant(merged), [*step.metrics, *step.log_specs.values()]))
    for metric in step.metrics:
        metric.assign(next(pieces))
    results, logs = model.get_metrics_result(), dict(zip(step.log_specs, pieces, strict=True))
    pairs = [(name, results[name], expected) for name, expected in whole.results.items()]
    for name, found, expected in pairs + [(name, logs[name], whole.logs[name]) for name in step.plain_logs]:
        if not _close(found, expected, tolerance):
            raise Unsplittable(f'its metric "{name}" cannot be merged from parts of a batch')


def _entries_by_metric(variables: Sequence[Any]) -> list[list[int]]:
    entries: dict[str, list[int]] = {}
    offset = 0
    for variable in variables:
        size = variable.shape.num_elements()
        entries.setdefault(variable.name.rpartition("/")[0], []).extend(range(offset, offset + size))
        offset += size
    return list(entries.values())


def _values(variables: Sequence[Any]) -> Vector:
    return np.array(flatten([variable.read_value() for variable in variables], tf.float64))


def _close(found: Any, expected: Any, tolerance: float) -> bool:
    """By the norm of the whole, since single entries can be nothing but rounding."""
    found, expected = (np.asarray(each, np.float64).reshape(-1) for each in (found, expected))
    if found.shape != expected.shape or not np.array_equal(np.isnan(found), np.isnan(expected)):
        return False
    finite = np.isfinite(found) & np.isfinite(expected)
    return bool(
        np.linalg.norm(found[finite] - expected[finite])
        <= tolerance * np.linalg.norm(expected[finite]) + 1e-12
    )
