"""Tries a few rows whole and in parts, before training, to see that parts keep the step's meaning."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.training import randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.interception import Unsplittable, run_intercepted
from elastrain.training.internals import replaced
from elastrain.training.split_step import SplitStep, flatten, unflatten
from elastrain.training.tree_sum import Vector
from elastrain.training.variables import Variables

_ROWS = 11


def probe(model: Any, step: SplitStep, layout: Layout, sample: Batch, variables: Variables) -> None:
    """Raises Unsplittable, or else tells `step` how its metrics and logs merge. The model is unchanged."""
    batch = Batch(sample.arrays, sample.order[:: max(len(sample) // _ROWS, 1)][:_ROWS])
    # Unlike sizes tell a mean over parts from a mean over rows.
    spans = [span for span in [(0, len(batch) // 3), (len(batch) // 3, len(batch))] if span[0] < span[1]]
    spans = [(0, 1), (1, 2)] if len(batch) == 2 else spans
    before = variables.snapshot()
    try:
        with _rows_made_independent():
            vector, reports = _in_parts(model, step, layout, batch, spans)
            model.reset_metrics()
            fresh = _values(step.metrics)
            whole_vector, whole_logs = _whole(model, step, layout, batch)
        _compare(
            model,
            step,
            vector,
            whole_vector,
            reports,
            [stop - start for start, stop in spans],
            fresh,
            whole_logs,
        )
    finally:
        variables.restore(before)


def _compare(
    model: Any,
    step: SplitStep,
    vector: Vector,
    whole_vector: Vector,
    reports: Vector,
    rows: list[int],
    fresh: Vector,
    whole_logs: dict[str, Any],
) -> None:
    tolerance = 5e-2 if any("16" in str(layer.compute_dtype) for layer in _layers(model)) else 1e-3
    gradient_length = sum(spec.shape.num_elements() for spec in step.gradient_specs)
    if not _close(vector[:gradient_length], whole_vector[:gradient_length], tolerance):
        raise Unsplittable("its loss or its model couples the rows of a batch")
    if not _close(vector[gradient_length:], whole_vector[gradient_length:], tolerance):
        raise Unsplittable("its step changes state in a way that parts do not add up to")

    # A metric that is given each row adds up. One that is given a batch's mean has to be averaged.
    whole_results, whole_metrics = model.get_metrics_result(), _values(step.metrics) - fresh
    added = reports.sum(axis=0)[: step.metrics_length]
    for entries in _entries_by_metric(step.metrics):
        step.averaged[entries] = not _close(added[entries], whole_metrics[entries], tolerance)
    step.plain_logs = {
        name for name, log in whole_logs.items() if not _close(log, whole_results.get(name, math.nan), 1e-6)
    }
    merged = step.merge(reports, rows)
    merged[: step.metrics_length] += fresh
    pieces = unflatten(tf.constant(merged), [*step.metrics, *step.log_specs.values()])
    for metric, piece in zip(step.metrics, pieces, strict=False):
        metric.assign(piece)
    results = model.get_metrics_result()
    logs = dict(zip(step.log_specs, pieces[len(step.metrics) :], strict=True))
    pairs = [(name, results[name], whole) for name, whole in whole_results.items()]
    for name, merged_value, whole in pairs + [
        (name, logs[name], whole_logs[name]) for name in step.plain_logs
    ]:
        if not _close(merged_value, whole, tolerance):
            raise Unsplittable(f'its metric "{name}" cannot be merged from parts of a batch')


def _in_parts(
    model: Any, step: SplitStep, layout: Layout, batch: Batch, spans: Sequence[tuple[int, int]]
) -> tuple[Vector, Vector]:
    def forward(leaves: Any, share: Any, totals: Any) -> tuple[list[Any], dict[str, Any]]:
        found = run_intercepted(model, layout.pack(leaves), share, totals)
        return [each for each in found.gradients if each is not None], found.logs

    totals = step.totals(batch, spans)
    results = [
        step.part(forward, map(tf.constant, batch.rows(a, b)), step.knobs(0, (b - a) / len(batch), totals))
        for a, b in spans
    ]
    return np.sum([vector for vector, _ in results], axis=0), np.array([report for _, report in results])


def _whole(model: Any, step: SplitStep, layout: Layout, batch: Batch) -> tuple[Vector, dict[str, Any]]:
    def move_weights() -> None:
        # In parts, the update comes last. A step that reads what it has just updated now gives itself away.
        for weight in model.trainable_weights:
            weight.assign(tf.convert_to_tensor(weight) * 0.5 + 0.25)

    state = _values(step.state)
    data = layout.pack(map(tf.constant, batch.rows(0, len(batch))))
    totals = tf.constant(step.totals(batch, [(0, len(batch))]))
    found = run_intercepted(model, data, tf.constant(1.0, tf.float64), totals, move_weights)
    gradients = flatten([each for each in found.gradients if each is not None], tf.float64)
    return np.concatenate([gradients, _values(step.state) - state]), found.logs


@contextlib.contextmanager
def _rows_made_independent() -> Iterator[None]:
    """Like all data-parallel training, BatchNorm sees one part at a time, and each part has its own draws."""

    def as_in_inference(
        call: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        return call(layer, inputs, training=False, mask=mask)

    with replaced(keras.layers.BatchNormalization, "call", as_in_inference), randomness.held_constant():
        yield


def _entries_by_metric(variables: Sequence[Any]) -> list[list[int]]:
    entries: dict[str, list[int]] = {}
    offset = 0
    for variable in variables:
        size = variable.shape.num_elements()
        entries.setdefault(variable.name.rpartition("/")[0], []).extend(range(offset, offset + size))
        offset += size
    return list(entries.values())


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in getattr(layer, "layers", []):
        yield from _layers(inner)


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
