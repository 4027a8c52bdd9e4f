"""The private names of Keras and TensorFlow that the runtime relies on, and the reason to bound versions."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.losses import loss as loss_module
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.utils import is_default
from keras.src.utils.python_utils import pythonify_logs
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.framework import auto_control_deps_utils, config
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

__all__ = ["gen_random_ops", "gen_stateless_random_ops_v2", "loss_module", "pythonify_logs"]

FIT_SIGNATURE = inspect.signature(Trainer.fit)

can_convert_arrays = array_data_adapter.can_convert_arrays
train_validation_split = array_slicing.train_validation_split


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a function for this thread alone. The replacement gets the original as its first argument."""
    original, own_attribute = getattr(owner, name), name in vars(owner)
    thread = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    # Keras objects track what is assigned to them, so instances are changed through their dictionary.
    assign = functools.partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    assign(name, functools.wraps(original)(dispatch))
    try:
        yield
    finally:
        if own_attribute:
            assign(name, original)
        else:
            del vars(owner)[name]


# Models and callbacks


def require_compiled(model: Any) -> None:
    model._assert_compile_called("fit")


def has_own_step(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(Trainer, name)


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def uses_strategy(model: Any) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def should_evaluate(model: Any, epoch: int, frequency: Any) -> bool:
    return bool(model._should_eval(epoch, frequency))


def epoch_logs(model: Any, last_logs: Any) -> dict[str, Any]:
    return dict(model._get_metrics_result_or_logs(last_logs))


def first_epoch(model: Any, asked: int) -> int:
    """BackupAndRestore sets its own."""
    return int(model._initial_epoch or asked)


def forget_first_epoch(model: Any) -> None:
    model._initial_epoch = None


def make_synchronous(callbacks: Any) -> None:
    callbacks._async_train = callbacks._async_test = False


def overrides_any(callback: Any, *hooks: str) -> bool:
    return not all(is_default(getattr(callback, hook)) for hook in hooks)


TENSORBOARD_PROCESS_STATE = {"_writers", "_prev_summary_state", "_is_tracing", "_profiler_started"}


def flush_summaries(tensorboard: Any) -> None:
    for writer in tensorboard._writers.values():
        writer.flush()


def is_seed_state(variable: Any) -> bool:
    return "seed_generator_state" in variable.name and variable.shape == (2,)


# Inputs


def checked_arrays(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """`(x, y, sample_weight)` as Keras's own pipeline would slice them: checked, cast, and in tuples."""
    adapter = array_data_adapter.ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
    return keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"))


def adapter_for(given: Any, in_parallel: bool) -> Any:
    """Keras's own reader of an input. `fit` takes one in place of the input."""
    shuffle = given.shuffle and isinstance(given.x, keras.utils.PyDataset)  # the others only warn of it
    adapter = data_adapters.get_data_adapter(
        given.x, given.y, given.sample_weight, given.batch_size, given.steps, shuffle, given.class_weight
    )
    if not in_parallel and isinstance(adapter, data_adapters.PyDatasetAdapter):
        adapter.enqueuer = None  # its threads would draw from the global generators in any order
    return adapter


def functions_of(dataset: Any) -> Iterator[Any]:
    """The concrete functions of a tf.data pipeline."""
    for wrapper in dataset._functions():
        yield wrapper.function
    for upstream in dataset._inputs():
        yield from functions_of(upstream)


def is_repeatable(adapter: Any) -> bool:
    return not isinstance(adapter, data_adapters.TorchDataLoaderAdapter)


# Graphs


def global_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


def call_flat(function: Any, tensors: Sequence[Any]) -> Any:
    """Call a concrete function without matching arguments, which costs more than a small step does."""
    return function._call_flat(list(tensors), function.captured_inputs)


def direct_caller(function: Any) -> Callable[[list[Any]], list[Any]]:
    """Flat, eager calls for between parts, where the caches are cold and each line of Python is dear."""
    graph, count = function._inference_function, len(function.outputs)
    is_fixed = not any(map(callable, function._captured_inputs))
    name, captured, run = graph.name, function.captured_inputs, context.context().call_function

    def call(tensors: list[Any]) -> list[Any]:
        with InterpolateRuntimeError(graph):  # it adds the line of the script that made the failing op
            return run(name, tensors + (captured if is_fixed else function.captured_inputs), count) or []

    return call


def captured_variables(function: Any) -> tuple[list[Any], list[Any]]:
    """All that a concrete function uses, in the same order in every process, and those that it writes."""
    by_handle = {id(variable.handle): variable for variable in function.variables}
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(function.graph)
    first = len(function.inputs) - len(function.captured_inputs)
    found = {
        index: by_handle[id(handle)]
        for index, handle in enumerate(function.captured_inputs, first)
        if id(handle) in by_handle
    }
    return list(found.values()), [variable for index, variable in found.items() if index not in read_only]
