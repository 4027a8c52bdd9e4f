"""The private names of TensorFlow that the runtime relies on, and the reason to bound its version."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.framework import auto_control_deps_utils, config, function_def_to_graph, ops
from tensorflow.python.ops import gen_random_ops, handle_data_util

__all__ = ["gen_random_ops"]

Caller = Callable[[list[Any]], list[Any]]


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of a class or module, for this thread. The replacement also gets the original."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        setattr(owner, name, original)


# Settings


def global_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed


def op_seeds() -> Any:
    """The `random.Random` from which ops and shuffles without a seed of their own take one."""
    return context.context()._rng


def kernel_settings() -> dict[str, Any]:
    """What a script can set that changes which kernels run."""
    return {
        "threads": tf.config.threading.get_intra_op_parallelism_threads(),
        "deterministic": config.is_op_determinism_enabled(),
        "tensor_float_32": config.tensor_float_32_execution_enabled(),
        "optimizer": tf.config.optimizer.get_experimental_options(),
        "jit": tf.config.optimizer.get_jit(),
    }


def use_kernel_settings(settings: dict[str, Any]) -> None:
    """Raises RuntimeError if the threads differ, once TensorFlow has run an op."""
    if settings["threads"] != tf.config.threading.get_intra_op_parallelism_threads():
        tf.config.threading.set_intra_op_parallelism_threads(settings["threads"])
    (config.enable_op_determinism if settings["deterministic"] else config.disable_op_determinism)()
    config.enable_tensor_float_32_execution(settings["tensor_float_32"])
    tf.config.optimizer.set_experimental_options(settings["optimizer"])
    tf.config.optimizer.set_jit(settings["jit"] or False)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism()
    try:
        yield
    finally:
        (config.enable_op_determinism if was_enabled else config.disable_op_determinism)()


@contextlib.contextmanager
def without_tensor_float_32() -> Iterator[None]:
    """With it, a GPU's results for a batch and for its parts differ by more than a wrong cut may."""
    was_enabled = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(was_enabled)


def allow_any_kernel() -> None:
    """Until the block of `deterministic_kernels` ends."""
    config.disable_op_determinism()


# Functions


def constant(array: Any) -> Any:
    """`tf.constant`, without the layers of Python around it."""
    eager = context.context()
    return ops.EagerTensor(
        array, eager.device_name, tf.string.as_datatype_enum if array.dtype == object else None
    )


def caller_of(function: Any) -> Caller:
    """Flat, eager calls. Matching arguments to a signature costs more than a small step does."""
    atomic = function._inference_function
    call = caller_by_name(atomic.name, function.captured_inputs, len(function.outputs))
    if any(map(callable, function._captured_inputs)):  # they are looked up anew at each call
        return lambda tensors: caller_by_name(atomic.name, function.captured_inputs, len(function.outputs))(
            tensors
        )

    def call_and_explain(tensors: list[Any]) -> list[Any]:
        with InterpolateRuntimeError(function._inference_function):  # it adds the line that made the op
            return call(tensors)

    return call_and_explain


def caller_by_name(name: Any, captured: Sequence[Any], outputs: int) -> Caller:
    run, captured = context.context().call_function, list(captured)
    return lambda tensors: run(name, tensors + captured, outputs) or []


def packed_outputs(function: Any, flat: Sequence[Any]) -> Any:
    return function.function_type.pack_output(flat)


def exported(function: Any) -> bytes:
    """The function first, and then those that it calls."""
    definitions = [function.function_def, *function.graph.as_graph_def().library.function]
    return bytes(FunctionDefLibrary(function=definitions).SerializeToString())


def imported(library: bytes, captured: Sequence[Any]) -> tuple[Caller, list[str]]:
    """Also the names that it has added, for `forget`."""
    context.ensure_initialized()
    definitions = FunctionDefLibrary.FromString(library).function
    new = [each for each in definitions if not context.context().has_function(each.signature.name)]
    for definition in new:
        context.context().add_function_def(definition)
    signature = definitions[0].signature
    return caller_by_name(signature.name.encode(), captured, len(signature.output_arg)), [
        e.signature.name for e in new
    ]


def forget(names: Sequence[str]) -> None:
    for name in names:
        context.context().remove_function(name)


def captured_variables(function: Any) -> list[Any]:
    """In the same order in every process."""
    by_handle = {id(variable.handle): variable for variable in function.variables}
    return [by_handle[id(each)] for each in function.captured_inputs if id(each) in by_handle]


# Graphs


def op_count(graph: Any) -> int:
    return int(graph.num_operations())


def number_of(op: Any) -> int:
    return int(op._id)


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def written_handles(op: Any) -> list[Any]:
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def bodies_of(op: Any) -> dict[str, Any]:
    """The graphs of the functions that an op calls, by the name of the attribute."""
    if "f" not in (kinds := _attribute_kinds(op)) and "body" not in kinds and "then_branch" not in kinds:
        return {}
    return {name: _graph_of(op.get_attr(name).name) for name in kinds if kinds[name] == "func"}


@functools.lru_cache(maxsize=256)
def _graph_of(name: str) -> Any:
    """Every traced function is known to the eager context, under a name that is never used again."""
    with tf.init_scope():
        return function_def_to_graph.function_def_to_graph(context.context().get_function_def(name))


_ATTRIBUTE_KINDS: dict[str, dict[str, str]] = {}


def _attribute_kinds(op: Any) -> dict[str, str]:
    if op.type not in _ATTRIBUTE_KINDS:
        _ATTRIBUTE_KINDS[op.type] = {each.name: each.type for each in op.op_def.attr}
    return _ATTRIBUTE_KINDS[op.type]


def runner_of(op: Any) -> Caller:
    """Runs an op of a graph at once, on other inputs."""
    if op.type == "Const":
        return lambda _: [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
    attributes: list[Any] = []
    for name, kind in _attribute_kinds(op).items():
        value = op.get_attr(name)
        if "shape" in kind:
            value = list(map(tf.TensorShape, value)) if "list" in kind else tf.TensorShape(value)
        attributes += [name, value]
    name, outputs = op.type.encode(), len(op.outputs)
    return lambda inputs: execute.execute(name, outputs, inputs, tuple(attributes), context.context()) or []


def copy_of(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Adds the op to the graph that is being traced, on other inputs."""
    graph, definition = ops.get_default_graph(), op.node_def
    attributes = {name: definition.attr[name] for name in definition.attr if name != "_class"}
    for attribute in attributes.values():
        for called in [attribute.func, *attribute.list.func]:
            if called.name and not graph._is_function(called.name):
                graph._add_function_recursive(op.graph._get_function(called.name))
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        types = [each.dtype for each in op.outputs]
        copy = graph._create_op_internal(op.type, list(inputs), types, name=op.name, attrs=attributes)
    for original, output in zip(op.outputs, copy.outputs, strict=True):
        if original.dtype in (tf.variant, tf.resource):
            handle_data_util.copy_handle_data(original, output)
        elif copy.inputs and original.shape.rank is not None and not output.shape.is_fully_defined():
            output.set_shape(original.shape)
    return list(copy.outputs)


@contextlib.contextmanager
def wrapping_gradients(
    registered: Callable[..., Any], custom: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """`registered` gets each op's gradient function and its arguments. `custom` wraps all other ones."""

    def lookup(original: Callable[..., Any], registry: Any, name: str) -> Any:
        found = original(registry, name)
        return functools.partial(registered, found) if registry is ops._gradient_registry and found else found

    def note(
        original: Callable[..., Any],
        name: Any,
        outputs: Any,
        inputs: Any,
        backward_function: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        return original(name, outputs, inputs, custom(backward_function), *more, **named)

    with replaced(type(ops._gradient_registry), "lookup", lookup), replaced(record, "record_operation", note):
        yield


# Objects with state


def is_keras_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name and variable.shape == (2,)


def saves_of(checkpoint: Any) -> int:
    """Its counter is made at the first save."""
    return 0 if checkpoint._save_counter is None else int(checkpoint._save_counter)


def set_saves_of(checkpoint: Any, saves: int) -> None:
    checkpoint.save_counter.assign(saves)


def saved_by(checkpoint: Any) -> dict[str, Any]:
    return {name: each for name, each in checkpoint._trackable_children().items() if name != "save_counter"}


@functools.cache
def count_passes() -> None:
    """Each pass over a shuffled dataset moves its order on, and TensorFlow does not tell how far."""
    begin_pass = tf.data.Dataset.__iter__

    def counted(dataset: Any) -> Any:
        is_our_own = (
            sys._getframe(1).f_globals.get("__package__", "") == f"{__package__}.inputs"
        )  # it repeats those
        for shuffle in _shuffles_in(dataset) if tf.executing_eagerly() and not is_our_own else ():
            _PASSES[shuffle] = _PASSES.get(shuffle, 0) + 1
        return begin_pass(dataset)

    tf.data.Dataset.__iter__ = counted


def passes_over(dataset: Any) -> list[int]:
    return [_PASSES.get(shuffle, 0) for shuffle in _shuffles_in(dataset)]


def make_passes_over(dataset: Any, passes: list[int]) -> None:
    for shuffle, wanted in zip(_shuffles_in(dataset), passes, strict=True):
        while _PASSES.get(shuffle, 0) < wanted:
            iter(shuffle)


_PASSES: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def _shuffles_in(dataset: Any) -> Iterator[Any]:
    """The last first, since a pass over it is one over the others too."""
    if getattr(dataset, "_reshuffle_each_iteration", False):
        yield dataset
    for source in dataset._inputs():
        yield from _shuffles_in(source)
