"""A step as every worker runs it: graphs over a list of variables. It needs TensorFlow, and not Keras."""

import contextlib
import functools
import platform
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.errors import Declined, cause_of
from elastrain_runtime.core.link import ALIGNMENT_BYTES, Array, Header
from elastrain_runtime.core.replica import Recipe, Result
from elastrain_runtime.frameworks.keras import graphs, tf_internals
from elastrain_runtime.frameworks.keras.tf_internals import Caller

LOADER = f"{__package__}.added_worker:load"

_KERNEL_CHOOSING_FLAGS = ("avx", "amx", "fma", "f16c", "sse4", "sve", "asimd", "bf16", "i8mm")
_LOCAL_OPS = ("PyFunc", "Print", "WriteFile", "ReadFile", "Summary", "Timestamp")
_IN_PLACE_BYTES = 2**16


class Unsendable(Exception):
    """Only the chief can run this graph. The message says why, as a clause."""


class Program:
    def __init__(self, variables: Sequence[Any], callers: Mapping[str, Caller], sums: int) -> None:
        """The first `sums` outputs of a part are added."""
        self._variables, self._callers, self._sums = variables, dict(callers), sums

    @property
    def variable_count(self) -> int:
        return len(self._variables)

    def read(self, index: int) -> Array:
        return array_of(self._variables[index].read_value())

    def write(self, index: int, value: Array) -> None:
        self._variables[index].assign(value, read_value=False)

    def compute(self, inputs: Sequence[Array]) -> Result:
        outputs = self._callers["part"](tensors_of(inputs))
        return Result(
            list(map(np.asarray, outputs[: self._sums])), list(map(array_of, outputs[self._sums :]))
        )

    def commit(self, total: Result, inputs: Sequence[Array]) -> list[Any]:
        return self._callers["commit"](tensors_of([*total.sums, *total.rows, *inputs]))

    def learn_to_measure(self, recipe: Recipe) -> None:
        self.learn(_imported(recipe, self._variables, self))

    def learn(self, callers: Mapping[str, Caller]) -> None:
        self._callers |= callers

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        return list(map(array_of, self._callers["measure"](tensors_of(inputs))))


def tensors_of(arrays: Sequence[Array]) -> list[Any]:
    return [_tensor_of(each) for each in arrays]


def _tensor_of(array: Array) -> Any:
    is_worth_it = array.nbytes >= _IN_PLACE_BYTES and array.dtype.kind == "f" and not _has_a_gpu()
    if is_worth_it and array.flags.carray and not array.ctypes.data % ALIGNMENT_BYTES:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf_internals.constant(array)


def array_of(tensor: Any) -> Array:
    """On a CPU it shares the tensor's memory."""
    is_plain = tensor.dtype not in (tf.bfloat16, tf.string)
    return np.asarray(tensor if is_plain else tensor.numpy(), tensor.dtype.as_numpy_dtype)


@functools.cache
def _has_a_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def setting() -> dict[str, str]:
    """What decides the bits of a graph's results."""
    if tf.config.list_physical_devices("GPU"):
        device = "GPU"  # the job manager keeps an exact job on one type of card
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        flags = next((line.split()[2:] for line in lines if line.startswith(("flags", "Features"))), [])
        device = " ".join(
            [platform.machine(), *sorted(f for f in flags if f.startswith(_KERNEL_CHOOSING_FLAGS))]
        )
    return {"TensorFlow": tf.__version__, "NumPy": np.__version__, "the device": device}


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
    for name, value in setting().items():
        if fields["setting"].get(name, value) != value:
            raise Declined(
                f"{name} is {value} on an added worker, and {fields['setting'][name]} on the chief"
            )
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
        program.commit(program.compute(arrays[first:middle]), arrays[middle:])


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
