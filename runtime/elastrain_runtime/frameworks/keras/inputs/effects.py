"""What the functions of a pipeline depend on besides their arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.graphs import nodes_of
from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.internals import Step

RANDOM_OPS = {
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "Multinomial",
    "SampleDistortedBoundingBoxV2", "RandomShuffle", "RandomGamma", "RandomPoissonV2",
}  # fmt: skip
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
SEEDS_AT = {"ShuffleDataset": 2, "ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}
"""The datasets that draw, each with the place of its two seeds among its inputs."""

# TensorFlow marks these as stateful, but they give the same result in every process.
_REPEATABLE_OPS = {
    "If", "While", "Case", "StatefulPartitionedCall", "Assert", "Print", "PrintV2", "ReadFile",
    "CheckNumerics", "CheckNumericsV2", "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
    "DummySeedGenerator", "DummyMemoryCache", "ReadVariableOp", "AssignVariableOp", "RngReadAndSkip",
}  # fmt: skip


class Uncuttable(Exception):
    """This input has to be read in order, by the chief. The message says why, as a clause."""


def steps_of(step: Step) -> Iterator[Step]:
    """From the sources on."""
    for each in step.inputs:
        yield from steps_of(each)
    yield step


def calls_python(function: Any) -> bool:
    return any(node.op in PYTHON_OPS for node in nodes_of(function))


def draws(function: Any) -> bool:
    return any(map(_is_seed, function.variables)) or draws_anew_each_round(function)


def draws_anew_each_round(function: Any) -> bool:
    """Under a global seed, these ops start again from the same numbers with each iterator."""
    return any(node.op in RANDOM_OPS or node.op in SEEDS_AT for node in nodes_of(function))


def has_random_ops(function: Any) -> bool:
    """Whether what it returns for an element depends on how many it has seen."""
    return any(map(_is_seed, function.variables)) or any(node.op in RANDOM_OPS for node in nodes_of(function))


def require_no_other_state(function: Any, kind: str) -> None:
    """Draws and calls to Python can be keyed. Nothing else can."""
    for variable in function.variables:
        if not _is_seed(variable):
            name = variable.name.removesuffix(":0")
            raise Uncuttable(f'a {kind} reads the variable "{name}", which can change during training')
    if any(map(internals.is_mutable_table, function.captured_inputs)):
        raise Uncuttable(f"a {kind} reads a table that can change during training")
    for op in (node.op for node in nodes_of(function)):
        is_accounted_for = op in _REPEATABLE_OPS | RANDOM_OPS | PYTHON_OPS or "Dataset" in op
        if op == "GeneratorDataset":
            raise Uncuttable("it comes from a generator")
        if internals.is_stateful(op) and not is_accounted_for:
            raise Uncuttable(f"a {kind} uses {op}, which keeps state of its own")


def texts_of(last: Step) -> Iterator[str]:
    """The strings that a pipeline starts from or has in its functions. Some may name its files."""
    for step in steps_of(last):
        tensors = [*step.settings.get("tensors", []), step.settings.get("filenames")]
        for function in step.functions:
            tensors += function.captured_inputs
            constants = (node.attr["value"].tensor for node in nodes_of(function) if node.op == "Const")
            yield from (text.decode(errors="surrogateescape") for c in constants for text in c.string_val)
        for tensor in (each for each in tensors if isinstance(each, tf.Tensor) and each.dtype == tf.string):
            yield from (text.decode(errors="surrogateescape") for text in tf.reshape(tensor, [-1]).numpy())


def python_of(last: Step) -> list[Any]:
    """The script's functions that a pipeline calls."""
    nodes = (node for step in steps_of(last) for each in step.functions for node in nodes_of(each))
    tokens = [node.attr["token"].s.decode() for node in nodes if node.op in PYTHON_OPS]
    return [next(internals.generator_behind(token), internals.python_function(token)) for token in tokens]


def op_seeds(nodes: Sequence[Any]) -> dict[str, int | None]:
    """By name, the seed of each op that draws: the script's, or the number that TensorFlow gave it."""
    by_name = {node.name: node for node in nodes}

    def constant(tensor: str) -> int | None:
        node = by_name.get(tensor.partition(":")[0])
        if node is not None and node.op == "SelectV2":  # it keeps the two seeds from both being 0
            return constant(node.input[2])
        is_constant = node is not None and node.op == "Const"
        return int(tf.make_ndarray(node.attr["value"].tensor)) if node is not None and is_constant else None

    seeds: dict[str, int | None] = {}
    for node in nodes:
        if node.op in RANDOM_OPS:
            first, second = (node.attr[name].i if name in node.attr else 0 for name in ("seed", "seed2"))
            # The second is how TensorFlow writes a seeded (0, 0).
            special: dict[tuple[int, int], int | None] = {(0, 0): None, (0, 2**31 - 1): 0}
            seeds[node.name] = special.get((first, second), second)
        elif node.op in SEEDS_AT:
            seed = constant(node.input[SEEDS_AT[node.op] + 1])
            seeds[node.name] = 2**63 if seed is None else seed  # the script computes it
    return seeds


def arguments_of(function: Any) -> list[Any]:
    return list(function.inputs[: len(function.inputs) - len(function.captured_inputs)])


def callees_of(node: Any) -> list[Any]:
    values = [node.attr[name] for name in sorted(node.attr) if not name.startswith("_")]
    return [
        callee for each in values for callee in ([each.func] if each.HasField("func") else each.list.func)
    ]


def _is_seed(variable: Any) -> bool:
    return tf_internals.is_keras_seed(variable) or internals.is_generator_state(variable)
