"""Tries a few rows whole and in parts, before training, to see that parts keep the step's meaning."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.training import randomness, sparse_gradients
from elastrain.training.batches import Batch, Layout
from elastrain.training.engine import Vector
from elastrain.training.gradient_layout import flatten, unflatten
from elastrain.training.interception import Unsplittable, run_intercepted
from elastrain.training.internals import all_layers, replaced
from elastrain.training.sparse_gradients import Slices
from elastrain.training.split_step import ROW, SCALAR, SplitStep
from elastrain.training.variables import Variables

_ROWS = 11
_CHUNK = 2**16  # numbers compared at a time, so that the trial needs no more memory than a step


@dataclass(frozen=True)
class _Parts:
    gradients: list[Any]
    """For each target their sum, or for a table each part's slices."""
    state_change: Vector
    reports: Vector


@dataclass(frozen=True)
class _Whole:
    gradients: list[Any]
    state_change: Vector
    metrics_before: Vector
    metrics_after: Vector
    results: dict[str, Any]
    logs: dict[str, Any]


def probe(model: Any, step: SplitStep, layout: Layout, sample: Batch, variables: Variables) -> None:
    """Raises Unsplittable, or tells `step` how tables, metrics and logs merge. The model is unchanged."""
    batch = sample.every(max(len(sample) // _ROWS, 1), _ROWS)
    if step.sum_layout.tables:  # with one row in both parts, it shows whether equal lookups are made once
        batch = Batch([np.concatenate([array, array[:1]]) for array in batch.rows()])
    cut = max(len(batch) // 3, 1)  # unlike sizes tell a mean over parts from a mean over rows
    spans = [(start, stop) for start, stop in [(0, cut), (cut, len(batch))] if start < stop]
    tolerance = 5e-2 if any("16" in str(layer.compute_dtype) for layer in all_layers(model)) else 1e-3
    trial = _trace_with_independent_rows(model, layout)
    before = variables.snapshot()
    try:
        parts = _in_parts(trial, step, batch, spans)
        whole = _whole(trial, model, step, batch)
        if not _all_close(_gradient_pairs(parts, whole), tolerance):
            raise Unsplittable("its loss or its model couples the rows of a batch")
        if not _close(parts.state_change, whole.state_change, tolerance):
            raise Unsplittable("its step changes state in a way that parts do not add up to")
        _learn_combining(step, parts, whole)
        _learn_merging(step, parts.reports, whole, tolerance)
        _check_merged(model, step, step.merge(parts.reports, spans), whole, tolerance)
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


def _in_parts(trial: Any, step: SplitStep, batch: Batch, spans: Sequence[tuple[int, int]]) -> _Parts:
    totals = step.totals(batch, spans)
    sums: dict[int, Any] = {}
    changes, reports = [], []
    for start, stop in spans:
        share = (stop - start) / len(batch)
        gradients, change, report = step.part(
            lambda *arguments: trial(*arguments, tf.constant(0.0, tf.float64)),
            batch.tensors(start, stop),
            step.knobs(0, share, totals),
        )
        for at, gradient in enumerate(map(_in_numpy, gradients)):
            if isinstance(gradient, Slices):
                sums.setdefault(at, []).append(Slices(gradient.indices, gradient.values * share))
            else:
                with np.errstate(all="ignore"):
                    sums[at] = gradient * share + sums.get(at, 0)
        changes.append(np.asarray(flatten(change, tf.float64)) * share)
        reports.append(report)
    return _Parts(list(sums.values()), np.sum(changes, axis=0), np.array(reports))


def _whole(trial: Any, model: Any, step: SplitStep, batch: Batch) -> _Whole:
    """Here the weights move where they would be updated, which exposes a step that reads them afterwards."""
    model.reset_metrics()
    state, metrics = _values(step.state), _values(step.metrics)
    one, totals = tf.constant(1.0, tf.float64), tf.constant(step.totals(batch, [(0, len(batch))]))
    gradients, logs = trial(batch.tensors(0, len(batch)), one, totals, one / 4)
    return _Whole(
        [_in_numpy(gradient) for gradient in gradients],
        _values(step.state) - state,
        metrics,
        _values(step.metrics),
        model.get_metrics_result(),
        logs,
    )


def _in_numpy(gradient: Any) -> Vector | Slices:
    if isinstance(gradient, tf.IndexedSlices):
        return Slices(
            np.asarray(gradient.indices, np.int64), np.asarray(tf.cast(gradient.values, tf.float64))
        )
    return np.asarray(gradient if gradient.dtype.size >= 4 else tf.cast(gradient, tf.float32))


def _gradient_pairs(parts: _Parts, whole: _Whole) -> Iterator[tuple[Vector, Vector]]:
    """Of a table, only the rows that either has touched."""
    for found, expected in zip(parts.gradients, whole.gradients, strict=True):
        if isinstance(expected, Slices):
            both = sparse_gradients.joined(found), expected
            touched = np.union1d(both[0].indices, expected.indices)
            found, expected = np.zeros((2, len(touched), *expected.values.shape[1:]))
            for rows, slices in zip((found, expected), both, strict=True):
                with np.errstate(all="ignore"):
                    np.add.at(rows, np.searchsorted(touched, slices.indices), slices.values)
        yield found, expected


def _learn_combining(step: SplitStep, parts: _Parts, whole: _Whole) -> None:
    for at in step.sum_layout.tables:
        for combine in (sparse_gradients.joined, sparse_gradients.merged):
            if np.array_equal(
                np.sort(combine(parts.gradients[at]).indices), np.sort(whole.gradients[at].indices)
            ):
                step.sum_layout.combine[at] = combine
                break
        else:
            raise Unsplittable("it looks up one embedding table both for each row and for the whole batch")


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
    return _all_close([(found, expected)], tolerance)


def _all_close(pairs: Iterable[tuple[Any, Any]], tolerance: float) -> bool:
    """By the norm of the whole, since single entries can be nothing but rounding."""
    error = norm = 0.0
    for pair in pairs:
        all_found, all_expected = (np.asarray(each).reshape(-1) for each in pair)
        if all_found.shape != all_expected.shape:
            return False
        for start in range(0, len(all_found), _CHUNK):
            found, expected = (
                each[start : start + _CHUNK].astype(float) for each in (all_found, all_expected)
            )
            if not np.array_equal(np.isnan(found), np.isnan(expected)):
                return False
            finite = np.isfinite(found) & np.isfinite(expected)
            error += np.square(found[finite] - expected[finite]).sum()
            norm += np.square(expected[finite]).sum()
    return math.sqrt(error) <= tolerance * math.sqrt(norm) + 1e-12
