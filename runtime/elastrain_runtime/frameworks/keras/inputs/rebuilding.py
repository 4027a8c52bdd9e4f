"""Builds a step of a pipeline again, on other inputs or with other functions.

It uses TensorFlow's ops as they are. The methods of `Dataset` would trace the script's functions again.
"""

import os
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable
from elastrain_runtime.frameworks.keras.inputs.internals import Step, nest

DEFAULT_CYCLE_LENGTH = 16
"""TensorFlow would take it from the number of cores, and the order would then depend on the node."""


def parallelism_of(step: Step) -> int:
    calls = int(step.settings.get("num_parallel_calls", 1))
    return len(os.sched_getaffinity(0)) if calls == tf.data.AUTOTUNE else calls


def has_open_cycle(step: Step) -> bool:
    return step.kind == "interleave" and int(step.settings["cycle_length"]) == tf.data.AUTOTUNE


def raw(op: str, spec: Any, source: Any, **arguments: Any) -> Any:
    flat = internals.flat_specs(spec)
    arguments["output_shapes"] = [each.shape for each in flat]
    if not op.startswith("PaddedBatch"):
        arguments["output_types"] = [each.dtype for each in flat]
    variant = getattr(tf.raw_ops, op)(input_dataset=tf.data.experimental.to_variant(source), **arguments)
    return tf.data.experimental.from_variant(variant, spec)


def mapped(source: Any, function: Any, spec: Any, parallelism: int) -> Any:
    arguments = _applying(function) | {"preserve_cardinality": True}
    if parallelism == 1:
        return raw("MapDataset", spec, source, **arguments)
    return raw(
        "ParallelMapDatasetV2",
        spec,
        source,
        num_parallel_calls=parallelism,
        deterministic="true",
        **arguments,
    )


def padded(step: Step, source: Any) -> Any:
    return raw(
        "PaddedBatchDatasetV2",
        step.dataset.element_spec,
        source,
        batch_size=step.settings["batch_size"],
        padded_shapes=nest.flatten(step.settings["padded_shapes"]),
        padding_values=nest.flatten(step.settings["padding_values"]),
        drop_remainder=step.settings["drop_remainder"],
    )


def rebuilt(step: Step, sources: list[Any], functions: list[Any]) -> Any:
    """Functions other than the step's own are called one element after another."""
    is_parallel = functions is step.functions
    source, settings, spec = sources[0], step.settings, step.dataset.element_spec
    match step.kind:
        case "prefetch" | "with_options":
            return source
        case "restructure":
            return tf.data.experimental.from_variant(tf.data.experimental.to_variant(source), spec)
        case "repeat" | "take" | "skip":
            return getattr(source, step.kind)(settings["count"])
        case "shard":
            return source.shard(settings["num_shards"], settings["index"])
        case "assert_cardinality":
            return tf.data.experimental.assert_cardinality(settings["expected_cardinality"])(source)
        case "zip":
            return tf.data.Dataset.zip(nest.pack_sequence_as(settings["datasets"], sources))
        case "concatenate":
            return source.concatenate(sources[1])
        case "sample_from_datasets":
            return tf.data.Dataset.choose_from_datasets(
                sources[1:], source, settings["stop_on_empty_dataset"]
            )
        case "ignore_errors":
            return source.ignore_errors()
        case "unbatch":
            return raw("UnbatchDataset", spec, source)
        case "batch":
            return source.batch(settings["batch_size"], settings["drop_remainder"])
        case "padded_batch":
            return padded(step, source)
        case "map":
            return mapped(source, functions[0], spec, parallelism_of(step) if is_parallel else 1)
        case "filter" | "take_while":
            op = "FilterDataset" if step.kind == "filter" else "TakeWhileDataset"
            return raw(op, spec, source, predicate=functions[0], other_arguments=functions[0].captured_inputs)
        case "flat_map":
            return raw("FlatMapDataset", spec, source, **_applying(functions[0]))
        case "interleave":
            return _interleaved(step, source, functions[0], is_parallel)
        case "scan":
            first = settings["initial_state"]
            flat = internals.to_flat(tf.nest.map_structure(tf.type_spec_from_value, first), first)
            arguments = _applying(functions[0]) | {"initial_state": flat, "preserve_cardinality": True}
            return raw("ScanDataset", spec, source, **arguments)
        case "window":
            return source.window(*(settings[name] for name in ("size", "shift", "stride", "drop_remainder")))
        case "group_by_window":
            arguments = {}
            for role, function in zip(
                ("key_func", "reduce_func", "window_size_func"), functions, strict=True
            ):
                arguments |= {role: function, f"{role}_other_arguments": function.captured_inputs}
            return raw("GroupByWindowDataset", spec, source, **arguments)
        case "rebatch":
            sizes, drops = settings["batch_sizes"], settings["drop_remainder"]
            return raw("RebatchDatasetV2", spec, source, batch_sizes=sizes, drop_remainder=drops)
        case "unique":
            return source.unique()
    raise Uncuttable(f"it has a step of the kind {step.kind}")


def _applying(function: Any) -> dict[str, Any]:
    return {"f": function, "other_arguments": function.captured_inputs}


def _interleaved(step: Step, source: Any, function: Any, is_parallel: bool) -> Any:
    settings, spec = step.settings, step.dataset.element_spec
    cycle = DEFAULT_CYCLE_LENGTH if has_open_cycle(step) else int(settings["cycle_length"])
    arguments = _applying(function) | {"cycle_length": cycle, "block_length": settings["block_length"]}
    if "deterministic" not in settings or not is_parallel:
        return raw("InterleaveDataset", spec, source, **arguments)
    return raw(
        "ParallelInterleaveDatasetV4",
        spec,
        source,
        buffer_output_elements=tf.data.AUTOTUNE,
        prefetch_input_elements=tf.data.AUTOTUNE,
        num_parallel_calls=min(parallelism_of(step), cycle) if "num_parallel_calls" in settings else cycle,
        deterministic="true",
        **arguments,
    )
