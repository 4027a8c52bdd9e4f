"""The private names of TensorFlow, Keras and Grain that cutting an input relies on."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import PyDatasetAdapter, data_adapter_utils
from keras.src.trainers.data_adapters.tf_dataset_adapter import make_class_weight_map_fn
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.data.util import nest, structure
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, random_seed
from tensorflow.python.ops import script_ops

__all__ = ["AttrValue", "FunctionDef", "make_class_weight_map_fn", "nest"]

ANONYMOUS = context.anonymous_name()
flat_specs = structure.get_flat_tensor_specs
from_flat = structure.from_compatible_tensor_list

# Pipelines

_KINDS = {
    "TensorSliceDataset": "from_tensor_slices", "TensorDataset": "from_tensors", "RangeDataset": "range",
    "CsvDatasetV2": "CsvDataset", "RandomDataset": "random",
    "MapDataset": "map", "ParallelMapDataset": "map", "FilterDataset": "filter", "FlatMapDataset": "flat_map",
    "InterleaveDataset": "interleave", "ParallelInterleaveDataset": "interleave",
    "BatchDataset": "batch", "ParallelBatchDataset": "batch", "PaddedBatchDataset": "padded_batch",
    "ShuffleDataset": "shuffle", "RepeatDataset": "repeat", "TakeDataset": "take", "SkipDataset": "skip",
    "ShardDataset": "shard", "CacheDataset": "cache", "PrefetchDataset": "prefetch",
    "OptionsDataset": "with_options", "AssertCardinalityDataset": "assert_cardinality",
    "ZipDataset": "zip", "ConcatenateDataset": "concatenate", "UnbatchDataset": "unbatch",
    "DirectedInterleaveDataset": "sample_from_datasets", "IgnoreErrorsDataset": "ignore_errors",
    "WindowDataset": "window", "GroupByWindowDataset": "group_by_window", "ScanDataset": "scan",
    "TakeWhileDataset": "take_while", "UniqueDataset": "unique", "RebatchDataset": "rebatch",
    "GeneratorDataset": "from_generator", "RestructuredDataset": "restructure",
}  # fmt: skip
_SETTINGS = (
    "batch_size", "block_length", "buffer_size", "count", "cycle_length", "datasets", "deterministic",
    "drop_remainder", "expected_cardinality", "filename", "index", "num_parallel_calls",
    "num_shards", "padded_shapes", "padding_values", "rerandomize", "reshuffle_each_iteration", "seed",
    "seed2", "stop_on_empty_dataset", "tensors",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Step:
    """One call in a tf.data pipeline."""

    kind: str
    """The name of the method, or of the class if `is_known` is false."""
    is_known: bool
    dataset: Any
    inputs: list["Step"]
    functions: list[Any]
    """Concrete, and flat in their arguments and results."""
    settings: dict[str, Any]


def step_of(dataset: Any) -> Step:
    if hasattr(dataset, "_impl"):  # a reader of files, which is a flat_map or an interleave over their names
        return step_of(dataset._impl)
    if hasattr(dataset, "_mapped_dataset"):  # the first half of ragged_batch
        return step_of(dataset._mapped_dataset)
    name = type(dataset).__name__.lstrip("_")
    if name == "VariantDataset" and _is_a_range(dataset):  # as `enumerate` wraps its counter
        name = "RangeDataset"
    return Step(
        _KINDS.get(name, name),
        name in _KINDS,
        dataset,
        [step_of(each) for each in dataset._inputs()],
        [wrapper.function for wrapper in dataset._functions()],
        {key: getattr(dataset, f"_{key}") for key in _SETTINGS if hasattr(dataset, f"_{key}")},
    )


def _is_a_range(dataset: Any) -> bool:
    if dataset.element_spec != tf.TensorSpec((), tf.int64):
        return False
    graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
    return {node.op for node in graph.node} == {"Const", "RangeDataset", "_Retval"}


def next_flat(iterator: Any) -> list[Any] | None:
    """None at the end. Putting a window's parts together again would cost more than reading it."""
    try:
        return list(
            tf.raw_ops.IteratorGetNext(
                iterator=iterator._iterator_resource,
                output_types=iterator._flat_output_types,
                output_shapes=iterator._flat_output_shapes,
            )
        )
    except tf.errors.OutOfRangeError:
        return None


# Functions


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is not None and bool(definition.is_stateful)


def register(function: FunctionDef) -> None:
    context.context().add_function_def(function)


def automatic_seeds(function: Any) -> dict[str, int]:
    """For it and each function below, by name: how many random ops got no seed, and were numbered from 0."""
    graphs, pending = {function.function_def.signature.name: function.graph}, [function.graph]
    while pending:
        for name, callee in pending.pop()._functions.items():
            if name not in graphs and callee._cached_graph is not None:
                graphs[name] = callee._cached_graph
                pending.append(callee._cached_graph)
    return {name: int(random_seed._graph_to_seed_dict.get(graph, 0)) for name, graph in graphs.items()}


def python_function(token: str) -> Any:
    """What a Python op calls."""
    registered = script_ops._py_funcs.get(token)
    return registered._func if isinstance(registered, script_ops.EagerFunc) else registered


def with_leading_argument(token: str, call: Callable[..., Any]) -> tuple[str, object]:
    """The token of a Python op that runs `call(first, original, *rest)`, and what must be kept alive."""
    original = script_ops._py_funcs.get(token)
    is_eager = isinstance(original, script_ops.EagerFunc)
    inner = python_function(token)

    def wrapper(first: Any, *rest: Any) -> Any:
        return call(first, inner, *rest)

    wrapped = script_ops.EagerFunc(wrapper, original._out_dtypes, False) if is_eager else wrapper
    return script_ops._py_funcs.insert(wrapped), wrapped


def is_keras_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name and variable.shape == (2,)


def is_global_keras_seed(variable: Any) -> bool:
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return generator is not None and generator.state.value.handle is variable.handle


def is_generator_state(variable: Any) -> bool:
    """Of a `tf.random.Generator`."""
    return "StateVar" in variable.name and variable.dtype == tf.int64 and variable.shape.rank == 1


def global_generators() -> list[Any]:
    """What is behind the functions of `random` and `numpy.random`, and in a job behind `default_rng()`."""
    entropy = getattr(vars(np.random.bit_generator)["randbits"], "__self__", None)
    return [random._inst, np.random.mtrand._rand, *([entropy] if type(entropy) is random.Random else [])]


# PyDataset and Grain


def standardizer(dataset: Any, class_weight: Any) -> Callable[[Any], Any]:
    """What Keras does to each batch of a PyDataset."""
    standardize: Callable[[Any], Any] = PyDatasetAdapter(dataset, class_weight)._standardize_batch
    return standardize


def specs_of(batches: list[Any]) -> Any:
    return data_adapter_utils.get_tensor_spec(batches)


def is_grain(dataset: Any) -> bool:
    return any(each.__module__.startswith("grain") for each in type(dataset).__mro__)


def grain_by_index(dataset: Any) -> Any:
    """The MapDataset whose items are this dataset's batches, or None."""
    kind = type(dataset).__name__
    if kind == "PrefetchIterDataset":  # what `to_iter_dataset` returns
        return grain_by_index(dataset._parent)
    if kind == "BatchIterDataset" and (rows := grain_by_index(dataset._parent)) is not None:
        return rows.batch(
            dataset._batch_size, drop_remainder=dataset._drop_remainder, batch_fn=dataset._batch_fn
        )

    def has_gaps(each: Any) -> bool:
        return type(each).__name__ in ("FilterMapDataset", "FlatMapMapDataset") or any(
            map(has_gaps, each.parents)
        )

    return dataset if isinstance(dataset, sys.modules["grain"].MapDataset) and not has_gaps(dataset) else None
