"""Tracing a step, and reading the graph that results."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from elastrain.training.variables import optimizer_variables


def trace_step(model: Any, step: Callable[..., Any], specs: Sequence[Any], jit_compile: bool) -> Any:
    """A concrete function. If tracing it built something, it is traced again, on what was built."""

    def count() -> int:
        return len(model.variables) + len(model.metrics_variables) + len(optimizer_variables(model))

    for _ in range(2):
        before = count()
        function = tf.function(step, autograph=False, jit_compile=jit_compile).get_concrete_function(*specs)
        if count() == before:
            break
    return function


def nodes_of(function: Any) -> Iterator[Any]:
    graph = function.graph.as_graph_def()
    yield from graph.node
    for called in graph.library.function:
        yield from called.node_def


def fingerprint_of(functions: Sequence[Any]) -> str:
    """Operations and numeric constants. Names are left out: they depend on what else the process has made."""
    marks = []
    for node in (node for function in functions for node in nodes_of(function)):
        is_number = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
        if node.op not in ("NoOp", "Identity"):
            marks.append(node.attr["value"].SerializeToString() if is_number else node.op.encode())
    return hashlib.sha256(b"\0".join(sorted(marks))).hexdigest()
