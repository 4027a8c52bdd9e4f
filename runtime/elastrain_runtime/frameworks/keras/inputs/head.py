"""The head of a tf.data pipeline fixes the order. Each round's is built anew, so any can come first.

A job always has a global seed, under which TensorFlow repeats in each epoch what a pipeline's functions
draw. Where the script has set no seed itself, those functions are keyed, so that epochs differ.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.frameworks.keras.inputs import effects, internals
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable, steps_of
from elastrain_runtime.frameworks.keras.inputs.internals import Step
from elastrain_runtime.frameworks.keras.inputs.keying import Keying
from elastrain_runtime.frameworks.keras.inputs.rebuilding import has_open_cycle, raw, rebuilt

Head = Callable[[int], Any]
"""From a round to its dataset."""

# A dataset of random numbers that a later call to fit uses again must give it other numbers.
_uses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Later(NamedTuple):
    """What follows a step in its pipeline."""

    repeats: bool = False
    shuffles: bool = False
    caches: bool = False

    def including(self, step: Step) -> "Later":
        if step.kind == "cache":
            return Later(caches=True)
        return Later(
            self.repeats or step.kind == "repeat", self.shuffles or step.kind == "shuffle", self.caches
        )


@dataclass
class Shuffle:
    """Each iterator that is opened on one of the script's shuffles gets its next order."""

    dataset: Any
    stride: int
    """How many iterators plain Keras opens on it in a round."""
    first: int = 0
    """How many had been opened before this call."""


class Heads:
    """Builds the heads of one pipeline."""

    def __init__(self, iterators_a_round: int, script_is_seeded: bool, taken: list[Any]) -> None:
        """`taken` are the shuffles that another input of this call has, and that must give other orders."""
        self._iterators_a_round, self._script_is_seeded = iterators_a_round, script_is_seeded
        self.taken = list(taken)
        self.shuffles: list[Shuffle] = []
        self.seed = 0
        """Of what the keyed functions draw."""
        self._keying = Keying(None, "head")
        self._unseeded, self._keyed = itertools.count(), itertools.count()

    def whole(self, step: Step, later: Later) -> Head:
        """`step` and all before it."""
        if not self._has_varying(step, later):
            return lambda round_number: step.dataset
        inputs = [self.whole(each, later.including(step)) for each in step.inputs]
        if step.kind == "cache":
            cached = inputs[0](0).cache()
            return lambda round_number: cached
        return self.on_top(step, inputs, later)

    def on_top(self, step: Step, inputs: list[Head], later: Later) -> Head:
        """`step` alone, on other inputs than its own."""
        if step.kind == "shuffle":
            return self._shuffled(step, inputs[0], later)
        if step.kind == "random":
            use = _uses[step.dataset] = _uses.get(step.dataset, -1) + 1
            seed = derive(*self._seeds_of(step), use)
            return lambda round_number: tf.data.Dataset.random(derive(seed, round_number) % 2**31, True)
        functions = self._functions_of(step, later)
        return lambda round_number: rebuilt(
            step, [each(round_number) for each in inputs], functions(round_number)
        )

    def for_reading_in_order(self, step: Step) -> Any:
        """One dataset for all rounds. It is the script's own, up to the first step that has to be keyed."""
        if step.kind == "cache":
            return step.dataset
        sources = list(map(self.for_reading_in_order, step.inputs))
        is_the_scripts = all(new is each.dataset for new, each in zip(sources, step.inputs, strict=True))
        if is_the_scripts and not self._needs_keys(step, Later()):
            return step.dataset
        heads: list[Head] = [functools.partial(lambda source, round_number: source, each) for each in sources]
        return self.on_top(step, heads, Later(repeats=True))(0)

    def require_repeatable(self, barrier: Step) -> None:
        """That every round of it, and of all before it, can be read on its own."""

        def check(step: Step, later: Later) -> None:
            for each in step.inputs:
                check(each, later.including(step))
            if step.kind == "from_generator":
                raise Uncuttable("it comes from a generator")
            if not step.is_known:
                raise Uncuttable(f"it has a step of the kind {step.kind}")
            if step.kind == "cache" and step.settings["filename"].numpy():
                raise Uncuttable("its cache is a file")
            where = f"its {step.kind}" if step is barrier else f"a {step.kind} before its {barrier.kind}"
            for function in step.functions:
                effects.require_no_other_state(function, step.kind)
                if effects.has_random_ops(function) and not self._needs_keys(step, later):
                    raise Uncuttable(f"{where} draws random numbers")
                if effects.calls_python(function):
                    raise Uncuttable(f"{where} calls Python")

        check(barrier, Later())

    def require_no_split_of_a_shuffled_cache(self, last: Step) -> None:
        """The script's own cache can have another order, so a test set's rows would be trained on."""
        for split in (step for step in steps_of(last) if step.kind in ("take", "skip", "shard", "zip")):
            if any(step.kind == "cache" and self._has_varying(step, Later()) for step in steps_of(split)):
                raise Uncuttable(f"its {split.kind} picks rows from a cache of shuffled ones")

    def _functions_of(self, step: Step, later: Later) -> Callable[[int], list[Any]]:
        if not self._needs_keys(step, later):
            return lambda round_number: step.functions
        counted = [(next(self._keyed), self._keying.counted(each)) for each in step.functions]
        return lambda round_number: [at(derive(self.seed, number, round_number)) for number, at in counted]

    def _shuffled(self, step: Step, source: Head, later: Later) -> Head:
        """With a seed, the orders are the ones that plain Keras would train on."""
        if not any(map(int, [step.settings[name] for name in ("seed", "seed2", "reshuffle_each_iteration")])):
            raise Uncuttable("a shuffle has no seed but keeps its order, which only TensorFlow knows")
        reshuffles, seeds = bool(step.settings["reshuffle_each_iteration"]), self._seeds_of(step)
        # A later shuffle opens this one only when it is read, which Keras's spare iterator never is.
        shuffle = Shuffle(step.dataset, 1 if later.shuffles else self._iterators_a_round)
        if reshuffles and (use := sum(each is step.dataset for each in self.taken)):
            seeds = derive(seeds, use), use
        elif reshuffles and not later.caches:
            self.shuffles.append(shuffle)
        self.taken.append(step.dataset)

        def shuffled(round_number: int) -> Any:
            first, second = seeds
            if reshuffles and not later.repeats:
                first, second = _seeds_of_iterator(seeds, shuffle.first + round_number * shuffle.stride)
            elif reshuffles and (number := shuffle.first + round_number):
                first, second = derive(seeds, number), number
            rows = source(round_number)
            return raw(
                "ShuffleDatasetV3",
                rows.element_spec,
                rows,
                buffer_size=step.settings["buffer_size"],
                seed=first,
                seed2=second,
                seed_generator=tf.raw_ops.DummySeedGenerator(),
                reshuffle_each_iteration=reshuffles and later.repeats,
            )

        return shuffled

    def _seeds_of(self, step: Step) -> tuple[int, int]:
        seeds = int(step.settings["seed"]), int(step.settings["seed2"])
        return seeds if any(seeds) else (derive(internals.global_seed(), "shuffle", next(self._unseeded)), 1)

    def _has_varying(self, step: Step, later: Later) -> bool:
        """Whether two iterators over it, or two nodes, could or should see different elements."""
        settings = step.settings
        if "seed2" in settings:
            is_unseeded = not (int(settings["seed"]) or int(settings["seed2"]))
            if is_unseeded or settings.get("reshuffle_each_iteration") or settings.get("rerandomize"):
                return True
        if settings.get("deterministic") == "false" or has_open_cycle(step) or self._needs_keys(step, later):
            return True
        return any(self._has_varying(each, later.including(step)) for each in step.inputs)

    def _needs_keys(self, step: Step, later: Later) -> bool:
        if self._script_is_seeded or later.caches:
            return False
        if step.kind == "random":
            return internals.is_automatic_eager_seed(int(step.settings["seed2"]))
        return any(map(effects.draws_anew_each_round, step.functions))


def _seeds_of_iterator(seeds: tuple[int, int], number: int) -> tuple[int, int]:
    """A shuffle draws two numbers from its own seeds for each iterator."""
    spec = tf.TensorSpec((), tf.int64)
    draws = tf.raw_ops.RandomDataset(
        seed=seeds[0], seed2=seeds[1], output_types=[spec.dtype], output_shapes=[()]
    )
    pair = tf.data.experimental.from_variant(draws, spec).skip(2 * number).batch(2).take(1)
    first, second = pair.get_single_element().numpy()
    return int(first), int(second)
