"""Traces a model's own `train_step`, and notes what the graph alone does not show."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.frameworks.keras import graphs, internals, tf_internals
from elastrain_runtime.frameworks.keras.graphs import Op, Tensor
from elastrain_runtime.frameworks.keras.tf_internals import replaced

SUMS = {"Sum", "L2Loss"}


class Uncuttable(Exception):
    """Parts of a batch would not add up to the whole. The message says why, as a clause."""


@dataclass
class Traced:
    function: Any = None
    targets: list[Tensor] = field(default_factory=list)
    """What is differentiated with respect to variables."""
    gradients: list[Any] = field(default_factory=list)
    """Tensors and IndexedSlices."""
    backward: set[Op] = field(default_factory=set)
    """The ops that compute those gradients."""
    starts: set[Op] = field(default_factory=set)
    """Where those begin, if they pass through float16.

    A part is weighed there, or it would overflow sooner.
    """
    by_hand: list[tuple[list[Tensor], set[Op]]] = field(default_factory=list)
    """For each custom gradient among them, what flows into it, and its ops."""
    into_sums: dict[Op, tuple[Op, ...]] = field(default_factory=dict)
    """An op that passes on the gradient of each sum, with the ops that make that sum's inputs."""
    statistics: set[Op] = field(default_factory=set)
    """The ops with which BatchNorm finds its mean and variance."""

    @functools.cached_property
    def ops(self) -> list[Op]:
        return graphs.ancestors(self.function.graph.get_operations(), graphs.producers)

    @functools.cached_property
    def captures(self) -> dict[Op, Tensor]:
        return graphs.captures_of(self.function)

    @property
    def arguments(self) -> list[Tensor]:
        return list(self.function.inputs[: len(self.function.inputs) - len(self.captures)])

    @functools.cached_property
    def variables(self) -> dict[Op, Any]:
        """By the placeholder of each one's handle."""
        by_handle = {id(variable.handle): variable for variable in self.function.variables}
        return {op: by_handle[id(value)] for op, value in self.captures.items() if id(value) in by_handle}

    @functools.cached_property
    def seeds(self) -> set[Op]:
        return {op for op, variable in self.variables.items() if tf_internals.is_keras_seed(variable)}

    @functools.cached_property
    def earlier_writes(self) -> dict[Op, list[Op]]:
        """For each op that uses variables, the latest op before it that wrote each of them."""
        latest: dict[Op, Op] = {}
        found = {}
        for op in self.ops:
            if handles := [each.op for each in op.inputs if each.op in self.variables]:
                found[op] = [latest[each] for each in handles if each in latest]
                if graphs.effects_of(op) - graphs.CHECKS:
                    latest |= {each.op: op for each in tf_internals.written_handles(op)}
        return found

    def needs_of(self, op: Op) -> list[Op]:
        return graphs.producers(op) + self.earlier_writes.get(op, [])


def trace(step: Callable[[Sequence[Tensor]], Any], specs: Sequence[Any]) -> Traced:
    try:
        return _trace(step, specs, _inlined_functions)
    except tf.errors.OperatorNotAllowedInGraphError:  # one of its functions needs AutoGraph, for an `if` say
        return _trace(step, specs, contextlib.nullcontext)


def _trace(
    step: Callable[[Sequence[Tensor]], Any], specs: Sequence[Any], context: Callable[[], Any]
) -> Traced:
    traced = Traced()

    def noted(*leaves: Tensor) -> Any:
        with _Notes(traced).being_taken(), context():
            return step(leaves)

    traced.function = tf.function(noted, autograph=False).get_concrete_function(*specs)
    return traced


class _Notes:
    def __init__(self, traced: Traced) -> None:
        self._traced, self._graph = traced, tf.compat.v1.get_default_graph()
        self._ranges: list[tuple[set[Op], int, int]] = []
        self._is_in_backward = False

    @contextlib.contextmanager
    def being_taken(self) -> Iterator[None]:
        with (
            replaced(tf.GradientTape, "gradient", self._gradient),
            replaced(keras.layers.BatchNormalization, internals.MOMENTS, self._moments),
            tf_internals.wrapping_gradients(self._registered, self._custom),
        ):
            yield
        in_order = sorted(self._graph.get_operations(), key=tf_internals.number_of)
        for ops, first, end in self._ranges:
            ops.update(op for op in in_order[first:end] if op.type != "Placeholder")
        # Differentiating a loop gives it further inputs, to keep its values in. They belong to the forward
        # pass.
        backward, number_of = self._traced.backward, tf_internals.number_of
        added = [
            e
            for op in in_order
            if op not in backward
            for e in graphs.producers(op)
            if number_of(e) > number_of(op)
        ]
        backward.difference_update(graphs.ancestors(added, graphs.producers))

    @contextlib.contextmanager
    def _collecting(self, ops: set[Op]) -> Iterator[None]:
        first = tf_internals.op_count(self._graph)
        yield
        self._ranges.append((ops, first, tf_internals.op_count(self._graph)))

    @property
    def _is_at_the_top(self) -> bool:
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self._graph

    @property
    def _has_float16(self) -> bool:
        return any(each.dtype == tf.float16 for op in self._graph.get_operations() for each in op.outputs)

    def _gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A gradient with respect to rows, as for an adversarial example, is just more of the forward
        pass."""
        are_variables = [isinstance(each, tf.Variable | keras.Variable) for each in tf.nest.flatten(sources)]
        is_weighted = any(each is not None for each in (*args[:1], kwargs.get("output_gradients")))
        if not (self._is_at_the_top and are_variables and all(are_variables)) or is_weighted:
            return original(tape, target, sources, *args, **kwargs)
        targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target) if each is not None]
        if any(each.shape.rank != 0 for each in targets):
            with tape:  # the gradient of a vector is that of its sum
                targets = [tf.reduce_sum(each) for each in targets]
        self._is_in_backward = True
        try:
            with self._collecting(self._traced.backward):
                if targets and not args and self._has_float16:
                    kwargs["output_gradients"] = [tf.identity(tf.ones_like(each)) for each in targets]
                    self._traced.starts.update(each.op for each in kwargs["output_gradients"])
                gradients = original(tape, targets or target, sources, *args, **kwargs)
        finally:
            self._is_in_backward = False
        self._traced.targets += targets
        self._traced.gradients += [each for each in tf.nest.flatten(gradients) if each is not None]
        return gradients

    def _registered(self, differentiate: Callable[..., Any], op: Any, *incoming: Any) -> Any:
        if self._is_in_backward and self._is_at_the_top and op.type in SUMS:
            incoming = (tf.identity(tf.convert_to_tensor(incoming[0])),)
            self._traced.into_sums[incoming[0].op] = tuple(graphs.producers(op))
        return differentiate(op, *incoming)

    def _custom(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        if not internals.is_custom_gradient(differentiate):
            return differentiate

        def noted(*incoming: Any) -> Any:
            if not self._is_in_backward:
                return differentiate(*incoming)
            ops: set[Op] = set()
            self._traced.by_hand.append(([each for each in incoming if tf.is_tensor(each)], ops))
            with self._collecting(ops):
                return differentiate(*incoming)

        return noted

    def _moments(self, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if layer.synchronized else self._collecting(self._traced.statistics):
            return original(layer, *args, **kwargs)


@contextlib.contextmanager
def _inlined_functions() -> Iterator[None]:
    """A `train_step` that is itself a tf.function would keep its gradients in a graph of its own."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
