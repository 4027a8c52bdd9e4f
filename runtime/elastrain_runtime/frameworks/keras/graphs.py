"""Reading a traced graph: the order of its ops, what they do besides computing, and how to make them
again."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from elastrain_runtime.frameworks.keras import tf_internals

Op: TypeAlias = Any
Tensor: TypeAlias = Any

ASSIGNMENTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
_CALLS = {"While", "If", "StatefulPartitionedCall"}
_READS = {
    "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp",
    "LookupTableFindV2", "LookupTableSizeV2", "CudnnRNNV3", "CudnnRNNBackpropV3", "EmptyTensorList",
}  # fmt: skip


def ancestors(roots: Iterable[Op], inputs_of: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """With the roots. Each comes after its inputs, and otherwise in the order in which they were traced."""
    found, pending = set(roots), list(roots)
    inputs: dict[Op, list[Op]] = {}
    while pending:
        op = pending.pop()
        inputs[op] = list(inputs_of(op))
        pending += [each for each in set(inputs[op]) if each not in found]
        found.update(inputs[op])
    ordered: dict[Op, None] = {}
    pending = sorted(found, key=tf_internals.number_of, reverse=True)
    while pending:  # a loop gets further inputs when it is differentiated, which are younger than it
        if missing := [each for each in inputs[pending[-1]] if each not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def producers(op: Op) -> list[Op]:
    return [each.op for each in op.inputs]


def nested(op: Op) -> Iterator[Op]:
    """The op, and all within the functions that it calls."""
    yield op
    for body in tf_internals.bodies_of(op).values():
        for inner in body.get_operations():
            yield from nested(inner)


def effects_of(op: Op) -> set[str]:
    """The types of the ops in it that must run even if nothing needs their outputs."""
    if not tf_internals.is_stateful(op):
        return set()
    return {each.type for each in nested(op) if tf_internals.is_stateful(each)} - _READS - _CALLS


def is_draw(op: Op) -> bool:
    kinds = ("StatelessRandom", "StatelessTruncated", "StatelessParameterized", "StatelessMultinomial")
    return bool(op.type.startswith(kinds) and not op.type.startswith("StatelessRandomGet"))


def made_again(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """In the graph that is being traced, or else at once."""
    if tf.executing_eagerly():
        return tf_internals.runner_of(op)(list(inputs))
    return tf_internals.copy_of(op, inputs)


def captures_of(function: Any) -> dict[Op, Tensor]:
    """What each placeholder that is not an argument stands for."""
    placeholders = function.inputs[len(function.inputs) - len(function.captured_inputs) :]
    return {each.op: value for each, value in zip(placeholders, function.captured_inputs, strict=True)}


def nodes_of(function: Any) -> Iterator[Any]:
    """With those of the functions that it calls."""
    graph = function.graph.as_graph_def()
    yield from graph.node
    for called in graph.library.function:
        yield from called.node_def


def op_types_of(function: Any) -> set[str]:
    return {node.op for node in nodes_of(function)}


def fingerprint_of(function: Any) -> str:
    """Operations and numeric constants. Names are left out: they depend on what else the process has made."""
    marks = []
    for node in nodes_of(function):
        is_number = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
        if node.op not in ("NoOp", "Identity"):
            marks.append(node.attr["value"].SerializeToString() if is_number else node.op.encode())
    return hashlib.sha256(b"\0".join(sorted(marks))).hexdigest()
