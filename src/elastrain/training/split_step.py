"""A step in two halves: the batch's parts are computed without changing anything, then one commit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.training import graphs, internals, randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.interception import Intercepted, Unsplittable, run_intercepted
from elastrain.training.seeds import derive
from elastrain.training.tree_sum import Vector, share_of, sum_subtrees
from elastrain.training.variables import distinct, optimizer_variables

# Their state is outside any variable, or would be the same in every part.
_UNSPLITTABLE_OPS = randomness.STATEFUL_RANDOM_OPS | {
    "PyFunc", "EagerPyFunc", "RngReadAndSkip", "IteratorGetNext", "LookupTableInsertV2",
}  # fmt: skip
SCALAR, ROW = tf.TensorSpec((), tf.float64), tf.TensorSpec((None,), tf.float64)

Forward = Callable[[Any, Any, Any], tuple[list[Any], dict[str, Any]]]


class SplitStep:
    """A part yields a vector (gradients, then changes of state) and a report (metric state, then logs).

    Vectors are summed by all workers. Reports go to the chief, which alone keeps the metrics.
    """

    def __init__(self, model: Any, layout: Layout, parts: int, jit_compile: bool) -> None:
        self.parts = parts
        self._model = model
        self._layout = layout
        self._traced: Intercepted
        inner = graphs.trace_step(model, self._forward, [layout.specs, SCALAR, ROW], jit_compile)
        self._shapes = [None if each is None else each.shape for each in self._traced.gradients]
        self._targets = self._traced.targets
        self._sort_variables(inner)
        self.gradient_specs = [tf.TensorSpec(each.shape, each.dtype) for each in inner.structured_outputs[0]]
        self.log_specs = {
            name: tf.TensorSpec.from_tensor(log) for name, log in sorted(self._traced.logs.items())
        }
        self._divisors = self._trace_divisors() if self._traced.divisors else None

        summed = [*self.gradient_specs, *self.state]
        self._dtype = tf.float64 if any(each.dtype == tf.float64 for each in summed) else tf.float32
        self.vector_length = sum(each.shape.num_elements() for each in summed)
        self.metrics_length = sum(each.shape.num_elements() for each in self.metrics)
        if not all(
            spec.shape.is_fully_defined() and spec.dtype != tf.string for spec in self.log_specs.values()
        ):
            raise Unsplittable("its train_step returns a log that is not a number of fixed shape")
        self.report_length = self.metrics_length + sum(
            s.shape.num_elements() for s in self.log_specs.values()
        )
        self.averaged = np.arange(self.report_length) >= self.metrics_length
        """Which entries of the reports are averaged by rows. The others are added. The probe settles it."""
        self.plain_logs: set[str] = set()
        """Logs that are not a metric's result."""

        part = tf.function(lambda leaves, knobs: self.part(inner, leaves, knobs), autograph=False)
        self._part = part.get_concrete_function(layout.specs, ROW)
        self._commit = tf.function(self._update, autograph=False).get_concrete_function(
            tf.TensorSpec((self.vector_length,), self._dtype),
            tf.TensorSpec((self.report_length,), tf.float64),
        )
        self.functions = [inner, self._commit]

    # Running

    def spans(self, rows: int) -> list[tuple[int, int]]:
        """Each part's rows."""
        return [share_of(rows, self.parts, part) for part in range(self.parts)]

    def compute(
        self, batch: Batch, seed: int, step: int, totals: Vector, size: int, rank: int
    ) -> tuple[list[Vector], Vector]:
        """This worker's subtrees of the sum, and a report for each of its parts."""
        first, end = share_of(self.parts, size, rank)
        reports = np.zeros((end - first, self.report_length))
        spans = self.spans(len(batch))

        def vector_of(part: int) -> Vector:
            start, stop = spans[part]
            if start == stop:
                return np.zeros(self.vector_length, self._dtype.as_numpy_dtype)
            knobs = self.knobs(derive(seed, "part", step, part), (stop - start) / len(batch), totals)
            vector, reports[part - first] = internals.call_flat(
                self._part, [*batch.tensors(start, stop), knobs]
            )
            return np.asarray(vector)

        return sum_subtrees(self.parts, size, rank, vector_of), reports

    def commit(self, total: Vector, report: Vector) -> dict[str, Any]:
        results, logs = internals.call_flat(self._commit, [tf.constant(total), tf.constant(report)])
        return {name: logs[name] if name in self.plain_logs else results[name] for name in logs}

    def merge(self, reports: Vector, spans: Sequence[tuple[int, int]]) -> Vector:
        rows = [stop - start for start, stop in spans]
        shares = np.array(rows)[:, None] / sum(rows)
        with np.errstate(all="ignore"):
            merged: Vector = np.where(self.averaged, reports * shares, reports).sum(axis=0)
        return merged

    def totals(self, batch: Batch, spans: Sequence[tuple[int, int]]) -> Vector:
        """The chief finds the divisors of all parts, which costs little: they come from masks and weights."""
        if self._divisors is None:
            return np.empty(0)
        divisors = [
            self._divisors(*batch.tensors(start, stop)).numpy() for start, stop in spans if start < stop
        ]
        return np.asarray(np.sum(divisors, axis=0))

    @staticmethod
    def knobs(key: int, share: float, totals: Vector) -> Any:
        """One tensor, since each conversion costs as much as a small op."""
        return tf.constant(np.array([key >> 31, key % 2**31, share, *totals], np.float64))

    # Tracing

    def part(self, forward: Forward, leaves: Any, knobs: Any) -> tuple[Any, Any]:
        key, share, totals = knobs[:2], knobs[2], knobs[3:]
        touched = [*self.seeds, *self.state, *self.metrics]
        before = {id(variable): variable.read_value() for variable in touched}
        for seed in self.seeds:
            seed.assign(before[id(seed)] + tf.cast(key, seed.dtype))
        for metric in self.metrics:
            metric.assign(tf.zeros(metric.shape, metric.dtype))
        gradients, logs = forward(leaves, share, totals)
        changes = [variable.read_value() - before[id(variable)] for variable in self.state]
        vector = flatten([*gradients, *changes], self._dtype) * tf.cast(share, self._dtype)
        measured = [metric.read_value() for metric in self.metrics]
        report = flatten([*measured, *(logs[name] for name in self.log_specs)], tf.float64)
        for variable in touched:
            variable.assign(before[id(variable)])
        return vector, report

    def _forward(self, leaves: Any, share: Any, totals: Any) -> tuple[list[Any], dict[str, Any]]:
        self._traced = run_intercepted(self._model, self._layout.pack(leaves), share, totals)
        targets = self._traced.targets or self._model.trainable_variables
        pairs = zip(self._traced.gradients, targets, strict=True)
        return [tf.ensure_shape(g, target.shape) for g, target in pairs if g is not None], self._traced.logs

    def _update(self, total: Any, report: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        pieces = iter(unflatten(total, [*self.gradient_specs, *self.state]))
        gradients = [None if shape is None else next(pieces) for shape in self._shapes]
        self._model.optimizer.apply(gradients, self._targets)
        for variable in self.state:
            variable.assign_add(next(pieces))
        pieces = iter(unflatten(report, [*self.metrics, *self.log_specs.values()]))
        for metric in self.metrics:
            metric.assign_add(next(pieces))
        return self._model.get_metrics_result(), dict(zip(self.log_specs, pieces, strict=True))

    def _sort_variables(self, inner: Any) -> None:
        for node in graphs.nodes_of(inner):
            if node.op in _UNSPLITTABLE_OPS:
                raise Unsplittable(f"its step uses {node.op}, which keeps state of its own")
        model = self._model
        _, written = internals.captured_variables(inner)
        other = distinct(written, without=[*model.trainable_variables, *optimizer_variables(model)])
        if len(other) < len(written):
            raise Unsplittable("its step writes trainable weights itself, or through a second optimizer")
        self.seeds = [variable for variable in other if internals.is_seed_state(variable)]
        self.state = distinct(other, without=[*self.seeds, *model.metrics_variables])
        self.metrics = distinct(other, without=[*self.seeds, *self.state])
        if not all(each.dtype.is_floating or each.dtype.is_integer for each in other):
            raise Unsplittable("its step writes a variable that is not a number")

    def _trace_divisors(self) -> Any:
        def divisors(*leaves: Any) -> Any:
            ones = tf.ones(len(self._traced.divisors), tf.float64)
            return tf.stack(run_intercepted(self._model, self._layout.pack(leaves), ones[0], ones).divisors)

        whole = tf.compat.v1.wrap_function(divisors, self._layout.specs)
        pruned = whole.prune(whole.inputs[: len(self._layout.specs)], whole.outputs[0])
        if any(node.op.startswith("StatelessRandom") for node in pruned.graph.as_graph_def().node):
            raise Unsplittable("the mask or the weights of its loss depend on a random draw")
        return pruned


def flatten(tensors: Sequence[Any], dtype: Any) -> Any:
    return tf.concat([tf.zeros(0, dtype), *(tf.reshape(tf.cast(each, dtype), [-1]) for each in tensors)], 0)


def unflatten(vector: Any, like: Sequence[Any]) -> list[Any]:
    pieces = tf.split(vector, [math.prod(each.shape) for each in like]) if like else []
    return [
        tf.cast(tf.reshape(piece if each.dtype.is_floating else tf.round(piece), each.shape), each.dtype)
        for piece, each in zip(pieces, like, strict=True)
    ]
