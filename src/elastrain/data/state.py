"""What a function of a pipeline depends on besides its arguments."""

from collections.abc import Iterator
from typing import Any

from elastrain.data import internals
from elastrain.data.source import Uncuttable
from elastrain.training import graphs

RANDOM_OPS = {
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "Multinomial",
    "SampleDistortedBoundingBoxV2", "RandomShuffle", "RandomGamma", "RandomPoissonV2",
}  # fmt: skip
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}

# TensorFlow marks these as stateful, but they give the same result in every process.
_REPEATABLE_OPS = {
    "If", "While", "Case", "StatefulPartitionedCall", "Assert", "Print", "PrintV2", "ReadFile",
    "CheckNumerics", "CheckNumericsV2", "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
    "DummySeedGenerator", "DummyMemoryCache", "ReadVariableOp", "AssignVariableOp", "RngReadAndSkip",
}  # fmt: skip


def is_seed(variable: Any) -> bool:
    return internals.is_keras_seed(variable) or internals.is_generator_state(variable)


def calls_python(function: Any) -> bool:
    return not PYTHON_OPS.isdisjoint(_ops_of(function))


def python_functions(function: Any) -> list[Any]:
    tokens = (node.attr["token"].s.decode() for node in graphs.nodes_of(function) if node.op in PYTHON_OPS)
    return list(map(internals.python_function, tokens))


def draws(function: Any) -> bool:
    return any(map(is_seed, function.variables)) or not RANDOM_OPS.isdisjoint(_ops_of(function))


def require_no_other_state(function: Any, kind: str) -> None:
    """Draws and calls to Python can be keyed. Nothing else can."""
    for variable in function.variables:
        if not is_seed(variable):
            name = variable.name.removesuffix(":0")
            raise Uncuttable(f'a {kind} reads the variable "{name}", which can change during training')
    for op in _ops_of(function):
        is_accounted_for = op in _REPEATABLE_OPS | RANDOM_OPS | PYTHON_OPS or "Dataset" in op
        if op == "GeneratorDataset":
            raise Uncuttable("it comes from a generator")
        if internals.is_stateful(op) and not is_accounted_for:
            raise Uncuttable(f"a {kind} uses {op}, which keeps state of its own")


def _ops_of(function: Any) -> Iterator[str]:
    return (node.op for node in graphs.nodes_of(function))
