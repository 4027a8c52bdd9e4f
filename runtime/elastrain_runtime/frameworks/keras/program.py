"""A step as every worker runs it: graphs over a list of variables. It needs TensorFlow, and not Keras."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core import machine
from elastrain_runtime.core.errors import Declined, cause_of
from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.core.replica import Recipe, Result, Total
from elastrain_runtime.core.vectors import HostVectors, Vectors
from elastrain_runtime.frameworks.keras import graphs, tf_internals
from elastrain_runtime.frameworks.keras.tensors import (
    DeviceVectors,
    array_of,
    device_of,
    has_a_gpu,
    tensors_of,
)
from elastrain_runtime.frameworks.keras.tf_internals import Caller

LOADER = f"{__package__}.added_worker:load"

_LOCAL_OPS = ("PyFunc", "Print", "WriteFile", "ReadFile", "Summary", "Timestamp")


class Unsendable(Exception):
    """Only the chief can run this graph. The message says why, as a clause."""


class Program:
    def __init__(self, variables: Sequence[Any], callers: Mapping[str, Caller], sums: int) -> None:
        """The first `sums` outputs of a part are added."""
        self._variables, self._callers, self._sums = variables, dict(callers), sums
        self._device = device_of(variables)
        self.vectors: Vectors = DeviceVectors(self._device) if self._device else HostVectors()

    @property
    def variable_count(self) -> int:
        return len(self._variables)

    def read(self, index: int) -> Array:
        return array_of(self._variables[index].read_value())

    def write(self, index: int, value: Array) -> None:
        self._variables[index].assign(value, read_value=False)

    def update(self, index: int, value: Any) -> None:
        self.write(index, value)

    def compute(self, inputs: Sequence[Array]) -> Result:
        if self._device:
            with tf.device(self._device):
                outputs = self._callers["part"](tensors_of(inputs))
        else:
            outputs = list(map(array_of, self._callers["part"](tensors_of(inputs))))
        return Result(outputs[: self._sums], outputs[self._sums :])

    def commit(self, total: Total, inputs: Sequence[Array]) -> list[Any]:
        join = self.vectors.join if self._device else np.concatenate
        rows = [join(pieces) for pieces in zip(*total.rows, strict=True)]
        with tf.device(self._device) if self._device else contextlib.nullcontext():
            return self._callers["commit"](tensors_of([*total.sums, *rows, *inputs]))

    def learn_to_measure(self, recipe: Recipe) -> None:
        self.learn(_imported(recipe, self._variables, self))

    def learn(self, callers: Mapping[str, Caller]) -> None:
        self._callers |= callers

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        return list(map(array_of, self._callers["measure"](tensors_of(inputs))))


def setting() -> dict[str, str]:
    """What decides the bits of a graph's results."""
    return {"TensorFlow": tf.__version__} | machine.setting(has_a_gpu())


# Sending


def recipe_of(functions: Mapping[str, Any], variables: Sequence[Any]) -> Recipe:
    """Raises Unsendable."""
    indexes = {id(variable.handle): index for index, variable in enumerate(variables)}
    arrays: list[Array | bytes] = []

    def kept(content: Array | bytes) -> int:
        arrays.append(content)
        return len(arrays) - 1

    def described(captured: Any) -> list[Any]:
        if id(captured) in indexes:
            return ["variable", indexes[id(captured)]]
        if captured.dtype in (tf.resource, tf.variant):
            raise Unsendable("its step uses a table or an iterator beside its weights")
        return ["constant", kept(array_of(captured))]

    graphs_by_name = {}
    for name, function in functions.items():
        if local := sorted(op for op in graphs.op_types_of(function) if any(x in op for x in _LOCAL_OPS)):
            raise Unsendable(f"its step uses {local[0]}, which has to run once, beside the script")
        captures = list(map(described, function.captured_inputs))
        graphs_by_name[name] = {"graph": kept(tf_internals.exported(function)), "captures": captures}
    return Recipe({"graphs": graphs_by_name}, arrays)


def with_all_that_loading_needs(
    recipe: Recipe, variables: Sequence[Any], sums: int, exact: bool, sample: Sequence[Sequence[Array]]
) -> Recipe:
    """`sample` has inputs for a part and for a commit, on which a newcomer warms up."""
    first = len(recipe.arrays)
    fields = recipe.fields | {
        "variables": [[variable.dtype.name, variable.shape.as_list()] for variable in variables],
        "sums": sums,
        "kernels": tf_internals.kernel_settings(),
        "setting": setting() if exact else {},
        "sample": [first, first + len(sample[0])],
    }
    return Recipe(fields, [*recipe.arrays, *sample[0], *sample[1]])


def load(recipe: Recipe) -> Program:
    """Raises Declined."""
    fields = recipe.fields
    machine.require_the_chiefs(setting(), fields["setting"])
    try:
        tf_internals.use_kernel_settings(fields["kernels"])
        variables = [
            tf.Variable(tf.zeros(shape, dtype), trainable=False) for dtype, shape in fields["variables"]
        ]
        program = Program(variables, {}, fields["sums"])
        program.learn(_imported(recipe, variables, program))
        _warm_up(program, recipe.arrays, *fields["sample"])
    except (RuntimeError, tf.errors.NotFoundError, tf.errors.ResourceExhaustedError) as error:
        raise Declined(f"an added worker cannot load the step ({cause_of(error)})") from None
    return program


def _warm_up(program: Program, arrays: Sequence[Any], first: int, middle: int) -> None:
    """A graph's first call optimizes it, and the others would wait for that."""
    for index in range(program.variable_count):
        program.write(index, program.read(index))
    with contextlib.suppress(tf.errors.InvalidArgumentError):  # a check of the script's may dislike zeros
        sums, rows, _ = program.compute(arrays[first:middle])
        program.commit(Total(sums, [rows]), arrays[middle:])


def _imported(recipe: Recipe, variables: Sequence[Any], owner: object) -> dict[str, Caller]:
    def imported(graph: Header) -> Caller:
        captured = [
            variables[number].handle if kind == "variable" else tf.constant(recipe.arrays[number])
            for kind, number in graph["captures"]
        ]
        caller, names = tf_internals.imported(bytes(recipe.arrays[graph["graph"]]), captured)
        weakref.finalize(owner, tf_internals.forget, names).atexit = False
        return caller

    return {name: imported(graph) for name, graph in recipe.fields["graphs"].items()}
