"""Cuts a tf.data pipeline into a head, which orders, and a tail, which treats each element on its own.

Shuffling, repeating and taking commute with a map, so they move into the head wherever they were written.
A batch leaves its rows apart in the head, as a window, and stacks them in the tail.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras.inputs import effects
from elastrain_runtime.frameworks.keras.inputs.effects import steps_of
from elastrain_runtime.frameworks.keras.inputs.head import Head, Heads, Later
from elastrain_runtime.frameworks.keras.inputs.internals import Step, nest
from elastrain_runtime.frameworks.keras.inputs.keying import Keying
from elastrain_runtime.frameworks.keras.inputs.rebuilding import mapped, padded, parallelism_of
from elastrain_runtime.frameworks.keras.inputs.tail import PythonCalls, as_is

Tail = Callable[[Any, Any], Any]
"""From a dataset of the head's elements and the first one's key, to a dataset of what they become."""

_COMMUTING = {"shuffle", "repeat", "take", "skip", "shard", "prefetch", "with_options", "assert_cardinality"}
_MAX_LANES = 8


@dataclass(frozen=True)
class Cut:
    head: Head
    tail: Tail | None = None
    maps: tuple[Step, ...] = ()
    """Those in the tail."""
    barriers: tuple[str, ...] = ()
    """The steps that keep earlier maps in the head."""
    rows: Tail | None = None
    """If the head's elements are windows: what their rows go through before they are stacked."""


class Cutter:
    def __init__(self, last: Step, heads: Heads, calls: PythonCalls) -> None:
        """Raises Uncuttable."""
        heads.require_no_split_of_a_shuffled_cache(last)
        self._heads, self._keying = heads, Keying(calls)
        self.is_parallel = True
        """Whether a tail that is built from here on treats several rows at once."""
        # A map of whole batches can only run in parallel across batches. The maps of rows share that out.
        widths = [parallelism_of(step) for step in steps_of(last) if step.kind == "map" and _is_batched(step)]
        self.lanes = min(max(widths, default=1), _MAX_LANES)
        self.threads = max((self._parallelism(step) for step in steps_of(last)), default=1)
        """For each lane."""
        self.cut = self._cut(last, Later())

    def _cut(self, step: Step, later: Later) -> Cut:
        if step.kind == "map":
            return self._map(step, self._cut(step.inputs[0], later))
        if step.kind in _COMMUTING:
            inner = self._cut(step.inputs[0], later.including(step))
            return replace(inner, head=self._heads.on_top(step, [inner.head], later))
        if step.kind in ("batch", "padded_batch"):
            return self._batch(step, self._cut(step.inputs[0], later))
        if step.kind == "zip":
            return self._zip(step, [self._cut(each, later) for each in step.inputs])
        holds_maps = any(each.kind == "map" for each in steps_of(step))
        self._heads.require_repeatable(step)
        return Cut(self._heads.whole(step, later), barriers=(step.kind,) * holds_maps)

    def _map(self, step: Step, inner: Cut) -> Cut:
        (function,) = step.functions
        effects.require_no_other_state(function, "map")
        needs_key = effects.draws(function) or effects.calls_python(function)
        function = self._keying.keyed(function) if needs_key else function
        parallelism = self._parallelism(step)

        def tail(elements: Any, key: Any) -> Any:
            elements = _through(inner.tail, elements, key)
            source = tf.data.Dataset.zip(_keys_from(key), elements) if needs_key else elements
            return mapped(source, function, step.dataset.element_spec, parallelism if self.is_parallel else 1)

        return replace(inner, tail=tail, maps=(*inner.maps, step))

    def _batch(self, step: Step, inner: Cut) -> Cut:
        if (rows := inner.tail) is None:
            return replace(inner, head=self._heads.on_top(step, [inner.head], Later()))
        size, drops = step.settings["batch_size"], step.settings["drop_remainder"]

        def stack(key: Any, window: Any) -> Any:
            made = rows(rows_of(window), first_row_key(key))
            return padded(step, made) if step.kind == "padded_batch" else made.batch(size, drops)

        return replace(
            inner,
            head=lambda round_number: inner.head(round_number).window(size, drop_remainder=drops),
            tail=lambda windows, key: tf.data.Dataset.zip(_keys_from(key), windows).flat_map(as_is(stack)),
            rows=rows,
        )

    def _zip(self, step: Step, branches: list[Cut]) -> Cut:
        barriers = tuple(barrier for each in branches for barrier in each.barriers)
        if not any(each.tail for each in branches):
            return Cut(self._heads.on_top(step, [each.head for each in branches], Later()), barriers=barriers)

        def tail(elements: Any, key: Any) -> Any:
            made = [
                _through(branch.tail, elements.map(as_is(lambda *all_of, n=number: all_of[n])), key)
                for number, branch in enumerate(branches)
            ]
            return tf.data.Dataset.zip(nest.pack_sequence_as(step.settings["datasets"], made))

        return Cut(
            lambda round_number: tf.data.Dataset.zip(tuple(each.head(round_number) for each in branches)),
            tail,
            tuple(each for branch in branches for each in branch.maps),
            barriers,
        )

    def _parallelism(self, step: Step) -> int:
        return 1 if step.kind != "map" or _is_batched(step) else -(-parallelism_of(step) // self.lanes)


def rows_of(window: Any) -> Any:
    return tf.data.Dataset.zip(window) if nest.is_nested(window) else window


def first_row_key(key: Any) -> Any:
    """Neighbouring keys lead to rows' keys that are far apart."""
    return tf.bitwise.bitwise_and(key * 0x2545F4914F6CDD1D, 2**62 - 1)


def _keys_from(key: Any) -> Any:
    return tf.data.Dataset.range(key, 2**63 - 1)


def _through(tail: Tail | None, elements: Any, key: Any) -> Any:
    return tail(elements, key) if tail else elements


def _is_batched(step: Step) -> bool:
    """Whether its elements are batches."""
    if step.kind in ("batch", "padded_batch", "unbatch"):
        return step.kind != "unbatch"
    return any(map(_is_batched, step.inputs))
