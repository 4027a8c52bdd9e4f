"""The private names of TensorFlow, Keras and Grain that reading an input relies on.

Keras's are imported where they are used, since a worker that makes a pipeline's batches needs none of them.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.util import nest, structure
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, random_seed
from tensorflow.python.ops import script_ops

__all__ = ["AttrValue", "FunctionDef", "FunctionDefLibrary", "nest"]

ANONYMOUS = context.anonymous_name()
flat_specs = structure.get_flat_tensor_specs
from_flat = structure.from_compatible_tensor_list
to_flat = structure.to_tensor_list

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
    "drop_remainder", "expected_cardinality", "filename", "filenames", "index", "num_parallel_calls",
    "num_shards", "padded_shapes", "padding_values", "rerandomize", "reshuffle_each_iteration", "seed",
    "seed2", "stop_on_empty_dataset", "tensors", "size", "shift", "stride", "initial_state", "batch_sizes",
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


def iterators_opened_on(shuffled: Any) -> int:
    """It opens one more to find out. An iterator's state begins with how many seeds its shuffle has drawn."""
    iterator = iter(shuffled)
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=1)
    contents = (TensorProto.FromString(tf.io.serialize_tensor(each).numpy()).tensor_content for each in state)
    # Each is a length and a message, and so lacks only the tag of the field that holds such messages.
    parts = (TensorProto.FromString(b"\x7a" + content).variant_val[0] for content in contents)
    part = next(each for each in parts if b"Shuffle@@epoch_num_random_samples" in each.metadata)
    count = part.metadata.count(b"@@")
    numbers = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(part.tensors[0].SerializeToString(), tf.variant),
        output_types=[tf.int64] * count,
        output_shapes=[()] * count,
    )
    return int(numbers[0]) // 2 - 1


def is_mutable_table(handle: Any) -> bool:
    return handle.dtype == tf.resource and 'ResourceHandle(name="table_' in repr(handle)


# Seeds


def global_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed


def eager_seed_generators() -> list[random.Random]:
    """What gives a seed to each eager random op that has none, once there is a global seed."""
    return [context.context()._rng] if global_seed() is not None else []


def is_automatic_eager_seed(op_seed: int) -> bool:
    generator = random.Random(global_seed())
    return any(generator.randint(0, context._MAXINT32) == op_seed for _ in range(100_000))


def automatic_seeds(function: Any) -> dict[str, int]:
    """For it and each function below, by name: how many random ops got no seed, and were numbered from 0."""
    graphs, pending = {function.function_def.signature.name: function.graph}, [function.graph]
    while pending:
        for name, callee in pending.pop()._functions.items():
            if name not in graphs and callee._cached_graph is not None:
                graphs[name] = callee._cached_graph
                pending.append(callee._cached_graph)
    return {name: int(random_seed._graph_to_seed_dict.get(graph, 0)) for name, graph in graphs.items()}


def is_global_keras_seed(variable: Any) -> bool:
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator

    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return generator is not None and generator.state.value.handle is variable.handle


def is_generator_state(variable: Any) -> bool:
    """Of a `tf.random.Generator`."""
    return "StateVar" in variable.name and variable.dtype == tf.int64 and variable.shape.rank == 1


# Functions


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is not None and bool(definition.is_stateful)


def register(function: FunctionDef) -> None:
    context.context().add_function_def(function)


def definition_of(name: str) -> FunctionDef:
    """A copy."""
    return FunctionDef.FromString(context.context().get_function_def(name).SerializeToString())


def call_by_name(name: str, tensors: Sequence[Any]) -> Any:
    """For a function with one result."""
    return context.context().call_function(name.encode(), list(tensors), 1)[0]


def call_flat(function: Any, tensors: Sequence[Any]) -> Any:
    return function._call_flat(list(tensors), function.captured_inputs)


def python_function(token: str) -> Any:
    """What a Python op calls."""
    registered = script_ops._py_funcs.get(token)
    return registered._func if isinstance(registered, script_ops.EagerFunc) else registered


def register_python(node: Any, function: Callable[..., Any]) -> object:
    """Points a Python op at `function`, for as long as the result is kept alive."""
    types = [tf.as_dtype(each) for each in node.attr["Tout"].list.type]
    registered = script_ops.EagerFunc(function, types, False) if node.op == "EagerPyFunc" else function
    node.attr["token"].s = script_ops._py_funcs.insert(registered).encode()
    return registered


def generator_behind(token: str) -> Iterator[Any]:
    """The script's function, if this op belongs to `from_generator`."""
    function = getattr(python_function(token), "__wrapped__", None)
    for cell in getattr(function, "__closure__", None) or ():
        if type(cell.cell_contents).__name__ == "_GeneratorState":
            yield cell.cell_contents._generator


def autograph_module() -> Any:
    """What code that AutoGraph has converted knows as `ag__`. It has the name of another module."""
    return autograph._TRANSPILER.get_extra_locals()["ag__"]


# Keras's adapters


def can_convert_arrays(arrays: Any) -> bool:
    from keras.src.trainers.data_adapters import array_data_adapter

    return bool(array_data_adapter.can_convert_arrays(arrays))


def checked_arrays(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """`(x, y, sample_weight)` as Keras's own pipeline would slice them: checked, cast, and in tuples."""
    from keras.src import tree
    from keras.src.trainers.data_adapters import ArrayDataAdapter, array_slicing

    adapter = ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
    return tree.lists_to_tuples(array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"))


def adapter_for(given: Any, in_parallel: bool) -> Any:
    """Keras's own reader of an input. `fit` takes one in place of the input."""
    from keras.src.trainers import data_adapters
    from keras.utils import PyDataset

    shuffle = given.shuffle and isinstance(given.x, PyDataset)  # the others only warn of it
    adapter = data_adapters.get_data_adapter(
        given.x, given.y, given.sample_weight, given.batch_size, given.steps, shuffle, given.class_weight
    )
    if not in_parallel and isinstance(adapter, data_adapters.PyDatasetAdapter):
        adapter.enqueuer = None  # its threads would draw from the global generators in any order
    return adapter


def is_repeatable(adapter: Any) -> bool:
    from keras.src.trainers import data_adapters

    return not isinstance(adapter, data_adapters.TorchDataLoaderAdapter)


def with_class_weight(dataset: Any, class_weight: Any) -> Any:
    from keras.src.trainers.data_adapters.tf_dataset_adapter import make_class_weight_map_fn

    return dataset.map(make_class_weight_map_fn(class_weight)) if class_weight else dataset


def standardized(batch: Any, class_weight: Any) -> Any:
    """What Keras does to each batch of a PyDataset."""
    from keras.src.trainers.data_adapters import PyDatasetAdapter

    return PyDatasetAdapter._standardize_batch(SimpleNamespace(class_weight=class_weight), batch)


def specs_of(batches: list[Any]) -> Any:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.get_tensor_spec(batches)


# Grain


def is_grain(dataset: Any) -> bool:
    return any(each.__module__.startswith("grain") for each in type(dataset).__mro__)


def without_cached_values(dataset: Any) -> Any:
    """For pickle. A Grain dataset caches names and times its reads, which is no state of the data's."""
    make, arguments, state, *_ = dataset.__reduce_ex__(5)
    cached = {n for n in state if isinstance(getattr(type(dataset), n, None), functools.cached_property)}
    return make, arguments, {name: value for name, value in state.items() if name not in cached}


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
