"""A step in two halves: the batch's parts are computed without changing anything, then one commit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.training import graphs, internals, randomness
from elastrain.training.batches import Batch, Layout
from elastrain.training.engine import Vector
from elastrain.training.gradient_layout import GradientLayout, flatten, unflatten
from elastrain.training.interception import Intercepted, Unsplittable, run_intercepted
from elastrain.training.seeds import derive
from elastrain.training.tree_sum import Sum, share_of, sum_subtrees
from elastrain.training.variables import distinct, optimizer_variables

# Their state is outside any variable, or would be the same in every part.
_UNSPLITTABLE_OPS = randomness.STATEFUL_RANDOM_OPS | {
    "PyFunc", "EagerPyFunc", "RngReadAndSkip", "IteratorGetNext", "LookupTableInsertV2",
}  # fmt: skip
SCALAR, ROW = tf.TensorSpec((), tf.float64), tf.TensorSpec((None,), tf.float64)

Forward = Callable[[Any, Any, Any], tuple[list[Any], dict[str, Any]]]


class SplitStep:
    """A part yields gradients, changes of state, and a report (metric state, then logs).

    All workers sum the first two. Reports go to the chief, which alone keeps the metrics.
    """

    def __init__(self, model: Any, layout: Layout, parts: int, jit_compile: bool) -> None:
        self.parts = parts
        self._model = model
        self._layout = layout
        self._traced: Intercepted
        inner = graphs.trace_step(model, self._forward, [layout.specs, SCALAR, ROW], jit_compile)
        self._targets = self._traced.targets
        self._gradients = self._traced.gradients
        self._sort_variables(inner)
        self.log_specs = {
            name: tf.TensorSpec.from_tensor(log) for name, log in sorted(self._traced.logs.items())
        }
        self._divisors = self._trace_divisors() if self._traced.divisors else None

        pairs = zip(self._gradients, self._targets or model.trainable_variables, strict=True)
        found = [(gradient, target) for gradient, target in pairs if gradient is not None]
        specs = [tf.TensorSpec(target.shape, gradient.dtype) for gradient, target in found]
        self._tables = {at: target for at, (g, target) in enumerate(found) if isinstance(g, tf.IndexedSlices)}
        self.sum_layout = GradientLayout([*specs, *self.state], list(self._tables))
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

        def packed_part(leaves: Any, knobs: Any) -> list[Any]:
            gradients, changes, report = self.part(inner, leaves, knobs)
            return [*self.sum_layout.pack([*gradients, *changes], share=knobs[2]), report]

        part = tf.function(packed_part, autograph=False).get_concrete_function(layout.specs, ROW)
        self._commit = tf.function(self._update, autograph=False).get_concrete_function(
            self.sum_layout.specs, tf.TensorSpec((self.report_length,), tf.float64)
        )
        self._run_part, self._run_commit = map(internals.direct_caller, (part, self._commit))
        self.functions = [inner, self._commit]

    # Running

    def spans(self, rows: int) -> list[tuple[int, int]]:
        """Each part's rows."""
        return [share_of(rows, self.parts, part) for part in range(self.parts)]

    def compute(
        self, batch: Batch, seed: int, step: int, totals: Vector, size: int, rank: int
    ) -> tuple[list[Sum], Vector]:
        """This worker's subtrees of the sum, and a report for each of its parts."""
        first, end = share_of(self.parts, size, rank)
        reports = np.zeros((end - first, self.report_length))
        inputs = {  # in one go, which is several times faster than between the parts
            part: [
                *batch.tensors(start, stop),
                self.knobs(derive(seed, "part", step, part), (stop - start) / len(batch), totals),
            ]
            for part, (start, stop) in enumerate(self.spans(len(batch))[first:end], first)
            if start < stop
        }

        def sum_of(part: int) -> Sum:
            if part not in inputs:
                return self.sum_layout.of_empty_part()
            *packed, reports[part - first] = self._run_part(inputs.pop(part))
            return self.sum_layout.sum_of(packed)

        return sum_subtrees(self.parts, size, rank, sum_of), reports

    def commit(self, total: Sum, report: Vector) -> dict[str, Any]:
        packed = self.sum_layout.tensors_of(total)
        outputs = self._run_commit([*packed, tf.constant(report)])
        results, logs = self._commit.function_type.pack_output(outputs)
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

    def part(self, forward: Forward, leaves: Any, knobs: Any) -> tuple[list[Any], list[Any], Any]:
        """Gradients and changes of state, yet to be multiplied by the part's share, and the report."""
        key, share, totals = knobs[:2], knobs[2], knobs[3:]
        touched = [*self.seeds, *self.state, *self.metrics]
        before = {id(variable): variable.read_value() for variable in touched}
        for seed in self.seeds:
            seed.assign(before[id(seed)] + tf.cast(key, seed.dtype))
        for metric in self.metrics:
            metric.assign(tf.zeros(metric.shape, metric.dtype))
        gradients, logs = forward(leaves, share, totals)
        changes = [variable.read_value() - before[id(variable)] for variable in self.state]
        measured = [metric.read_value() for metric in self.metrics]
        report = flatten([*measured, *(logs[name] for name in self.log_specs)], tf.float64)
        for variable in touched:
            variable.assign(before[id(variable)])
        return gradients, changes, report

    def _forward(self, leaves: Any, share: Any, totals: Any) -> tuple[list[Any], dict[str, Any]]:
        self._traced = run_intercepted(self._model, self._layout.pack(leaves), share, totals)
        return [each for each in self._traced.gradients if each is not None], self._traced.logs

    def _update(self, packed: Any, report: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        pieces = iter(self.sum_layout.unpack(packed))
        gradients = [None if each is None else next(pieces) for each in self._gradients]
        self._model.optimizer.apply(gradients, self._targets)
        for table in distinct(self._tables.values()):
            # After a sparse update, each part would otherwise copy the whole table to look up its rows.
            tf.raw_ops.DisableCopyOnRead(resource=table.handle)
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
