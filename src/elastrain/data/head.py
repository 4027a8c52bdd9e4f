"""The head of a tf.data pipeline fixes the order. Each round's is built anew, so any can come first."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from elastrain.data import internals, state
from elastrain.data.internals import Step, nest
from elastrain.data.source import Uncuttable
from elastrain.training.internals import global_seed
from elastrain.training.seeds import derive

Head = Callable[[int], Any]
"""From a round to its dataset."""

DEFAULT_CYCLE_LENGTH = 16
"""TensorFlow would take it from the number of cores, and the order would then depend on the node."""

# A shuffle that is used again, later in the pipeline or by a later call to fit, must give other orders.
_uses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Heads:
    """Builds the heads of one pipeline."""

    def __init__(self, iterators_a_round: int) -> None:
        """Keras may open two iterators in each round, and each one moves a seeded shuffle on."""
        self._iterators_a_round = iterators_a_round
        self._unseeded = itertools.count()

    def whole(self, step: Step, barrier: str, is_repeated: bool) -> Head:
        """`step` and all before it. `barrier` names the later step that keeps them out of the tail."""
        for each in steps_of(step):
            _require_repeatable(each, barrier)
        if not any(map(_varies, steps_of(step))):
            return lambda round_number: step.dataset
        if step.kind == "cache":
            cached = self.whole(step.inputs[0], "cache", False)(0).cache()
            return lambda round_number: cached
        is_repeated |= step.kind == "repeat"
        inputs = [self.whole(each, barrier, is_repeated) for each in step.inputs]
        return self.on_top(step, inputs, is_repeated)

    def on_top(self, step: Step, inputs: list[Head], is_repeated: bool) -> Head:
        """`step` alone, on other inputs than its own."""
        if step.kind == "shuffle":
            return self._shuffled(step, inputs[0], is_repeated)
        if step.kind == "random":
            seed = derive(*self._seeds_of(step), _next_use(step))
            return lambda round_number: tf.data.Dataset.random(derive(seed, round_number) % 2**31, True)
        return lambda round_number: _rebuilt(step, [each(round_number) for each in inputs])

    def _shuffled(self, step: Step, source: Head, is_repeated: bool) -> Head:
        """With a seed, the orders are the ones that plain Keras would train on."""
        if not any(map(int, [step.settings[name] for name in ("seed", "seed2", "reshuffle_each_iteration")])):
            raise Uncuttable("a shuffle has no seed but keeps its order, which only this process knows")
        reshuffles, seeds = bool(step.settings["reshuffle_each_iteration"]), self._seeds_of(step)
        if reshuffles and (use := _next_use(step)):
            seeds = derive(seeds, use), use

        def shuffled(round_number: int) -> Any:
            first, second = seeds
            if reshuffles and not is_repeated:
                first, second = _seeds_of_iterator(seeds, round_number * self._iterators_a_round)
            elif reshuffles and round_number:
                first, second = derive(seeds, round_number), round_number
            rows = source(round_number)
            return raw(
                "ShuffleDatasetV3",
                rows.element_spec,
                rows,
                buffer_size=step.settings["buffer_size"],
                seed=first,
                seed2=second,
                seed_generator=tf.raw_ops.DummySeedGenerator(),
                reshuffle_each_iteration=reshuffles and is_repeated,
            )

        return shuffled

    def _seeds_of(self, step: Step) -> tuple[int, int]:
        seeds = int(step.settings["seed"]), int(step.settings["seed2"])
        return seeds if any(seeds) else (derive(global_seed(), "shuffle", next(self._unseeded)), 1)


def steps_of(step: Step) -> Iterator[Step]:
    """From the sources on."""
    for each in step.inputs:
        yield from steps_of(each)
    yield step


def require_no_split_of_a_shuffled_cache(last: Step) -> None:
    """A head's cache has another order than the script's own, so a test set's rows would be trained on."""
    for split in (step for step in steps_of(last) if step.kind in ("take", "skip", "shard", "zip")):
        if any(step.kind == "cache" and any(map(_varies, steps_of(step))) for step in steps_of(split)):
            raise Uncuttable(f"its {split.kind} picks rows from a cache of shuffled ones")


def parallelism_of(step: Step) -> int:
    calls = int(step.settings.get("num_parallel_calls", 1))
    return len(os.sched_getaffinity(0)) if calls == tf.data.AUTOTUNE else calls


def has_open_cycle(step: Step) -> bool:
    return step.kind == "interleave" and int(step.settings["cycle_length"]) == tf.data.AUTOTUNE


def raw(op: str, spec: Any, source: Any, **arguments: Any) -> Any:
    """A dataset op as it is. The methods of `Dataset` would trace the script's functions again."""
    flat = internals.flat_specs(spec)
    arguments["output_shapes"] = [each.shape for each in flat]
    if not op.startswith("PaddedBatch"):
        arguments["output_types"] = [each.dtype for each in flat]
    variant = getattr(tf.raw_ops, op)(input_dataset=tf.data.experimental.to_variant(source), **arguments)
    return tf.data.experimental.from_variant(variant, spec)


def mapped(source: Any, function: Any, spec: Any, parallelism: int) -> Any:
    arguments = {"f": function, "other_arguments": function.captured_inputs, "preserve_cardinality": True}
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


def _rebuilt(step: Step, sources: list[Any]) -> Any:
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
            return mapped(source, step.functions[0], spec, parallelism_of(step))
        case "filter":
            return _applying("FilterDataset", step, source, "predicate")
        case "flat_map":
            return _applying("FlatMapDataset", step, source)
        case "interleave":
            return _interleaved(step, source)
    raise Uncuttable(f"its {step.kind} comes after a shuffle, or another step whose order varies")


def _applying(op: str, step: Step, source: Any, role: str = "f", **arguments: Any) -> Any:
    (function,) = step.functions
    arguments |= {role: function, "other_arguments": function.captured_inputs}
    return raw(op, step.dataset.element_spec, source, **arguments)


def _interleaved(step: Step, source: Any) -> Any:
    cycle = DEFAULT_CYCLE_LENGTH if has_open_cycle(step) else int(step.settings["cycle_length"])
    shape = {"cycle_length": cycle, "block_length": step.settings["block_length"]}
    if "deterministic" not in step.settings:
        return _applying("InterleaveDataset", step, source, **shape)
    return _applying(
        "ParallelInterleaveDatasetV4",
        step,
        source,
        buffer_output_elements=tf.data.AUTOTUNE,
        prefetch_input_elements=tf.data.AUTOTUNE,
        num_parallel_calls=min(parallelism_of(step), cycle)
        if "num_parallel_calls" in step.settings
        else cycle,
        deterministic="true",
        **shape,
    )


def _varies(step: Step) -> bool:
    """Whether two iterators over it, or two processes, could see different orders."""
    settings = step.settings
    if "seed2" in settings:
        is_unseeded = not (int(settings["seed"]) or int(settings["seed2"]))
        return is_unseeded or bool(settings.get("reshuffle_each_iteration") or settings.get("rerandomize"))
    return settings.get("deterministic") == "false" or has_open_cycle(step)


def _require_repeatable(step: Step, barrier: str) -> None:
    if step.kind == "from_generator":
        raise Uncuttable("it comes from a generator")
    if not step.is_known:
        raise Uncuttable(f"it has a step of the kind {step.kind}")
    if step.kind == "cache" and step.settings["filename"].numpy():
        raise Uncuttable("its cache is a file, which only one process can write")
    for function in step.functions:
        state.require_no_other_state(function, step.kind)
        where = f"its {barrier}" if step.kind == barrier else f"a {step.kind} before its {barrier}"
        if state.draws(function):
            raise Uncuttable(f"{where} draws random numbers")
        if state.calls_python(function):
            raise Uncuttable(f"{where} calls Python")


def _next_use(step: Step) -> int:
    use = _uses[step.dataset] = _uses.get(step.dataset, -1) + 1
    return use


def _seeds_of_iterator(seeds: tuple[int, int], number: int) -> tuple[int, int]:
    """A shuffle draws two numbers from its own seeds for each iterator."""
    spec = tf.TensorSpec((), tf.int64)
    draws = tf.raw_ops.RandomDataset(
        seed=seeds[0], seed2=seeds[1], output_types=[spec.dtype], output_shapes=[()]
    )
    pair = tf.data.experimental.from_variant(draws, spec).skip(2 * number).batch(2).take(1)
    first, second = pair.get_single_element().numpy()
    return int(first), int(second)
