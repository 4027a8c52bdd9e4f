"""A tf.data pipeline that has been cut."""

import functools
import re
import traceback
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.code import Copy, Original
from elastrain_runtime.data.recipe import Order, digest_of
from elastrain_runtime.frameworks.keras.inputs import effects, internals, tail
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Layout, Place, is_dense, leaves_of
from elastrain_runtime.frameworks.keras.inputs.cursor import Cursor
from elastrain_runtime.frameworks.keras.inputs.cutting import Cut, Cutter, first_row_key, rows_of
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable, steps_of
from elastrain_runtime.frameworks.keras.inputs.head import Heads
from elastrain_runtime.frameworks.keras.inputs.internals import Step
from elastrain_runtime.frameworks.keras.inputs.reader import Snapshot
from elastrain_runtime.frameworks.keras.inputs.rebuilding import DEFAULT_CYCLE_LENGTH, has_open_cycle
from elastrain_runtime.frameworks.keras.inputs.tail import PythonCalls, Tail
from elastrain_runtime.frameworks.keras.tensors import array_of


class Pipeline:
    loader = f"{tail.__name__}:load"
    has_epoch_hooks = False

    def __init__(self, given: Input, name: str, script_is_seeded: bool, taken: list[Any]) -> None:
        """Raises Uncuttable. `taken` are the shuffles that another input of this call has."""
        dataset = internals.with_class_weight(given.x, given.class_weight)
        if not is_dense(dataset.element_spec):
            raise Uncuttable("it is ragged or sparse, or has a part that is None")
        self._name, self.last = name, internals.step_of(dataset)
        self.layout = Layout.of(dataset.element_spec)
        self.count: int | None = count if (count := int(dataset.cardinality())) >= 0 else None
        self._leaf_order = _leaf_order(dataset.element_spec)
        # Keras opens a spare iterator after each round whose end it knows, which moves a shuffle on.
        self.heads = Heads(1 if given.steps or self.count is None else 2, script_is_seeded, taken)
        self._calls, steps = PythonCalls(), list(steps_of(self.last))
        with tf.device("CPU"):
            self._cutter = Cutter(self.last, self.heads, self._calls)
            self._cut = cut = self._cutter.cut
            self._element_spec = cut.head(0).element_spec
        self._kinds = tail.kinds_of(self._element_spec)
        self._cursor = Cursor(cut.head, _has_cache_and_an_end(steps))
        self._trial: Order | None = None
        self._opened: list[int] = []
        """How many iterators have been opened on each of the script's shuffles."""
        self.lanes = self._cutter.lanes if cut.tail else 0
        self.python = self._calls.functions or None
        self.is_keyed = any(
            effects.draws(each) or effects.calls_python(each) for s in steps for each in s.functions
        )
        self.cut = _describe(cut, steps)

    def order(self, seed: int, place: Place) -> Order | None:
        try:
            element = self._cursor.element(place.round, place.index)
        except tf.errors.OpError as error:
            error.add_note(f"The {self._name} input failed in {place}.")
            raise
        if element is None:
            return None
        if not self.lanes:
            return Order({}, [array_of(element[index]) for index in self._leaf_order])
        key = derive(seed, self._name, place.round, place.index)
        is_at_an_end = place.index in (0, (self.count or 0) - 1)
        return Order({"key": key, "is_at_an_end": is_at_an_end, "place": place}, element)

    def trial(self) -> Order | None:
        self._trial = self._trial or self.order(0, Place(0, 0, 0, 0))
        return self._trial

    def make(self, order: Order) -> list[Array]:
        try:
            batch = self._tail.run(order.settings["key"], order.element)
        except tf.errors.OpError as error:
            raise self._explained(error, order) from None
        if isinstance(code := self._calls.code, Copy):
            code.require_unchanged(surely=order.settings["is_at_an_end"])
        return batch

    def for_sending(self, order: Order) -> Order:
        return Order(order.settings, tail.packed_element(order.element, self._kinds))

    def use(self, code: Original | Copy) -> None:
        self._calls.code = code
        if isinstance(code, Original) and self._cutter.is_parallel:
            self._cutter.is_parallel = False
            vars(self).pop("_tail", None)

    def export(self) -> tuple[Header, dict[str, Array]]:
        with tf.device("CPU"):
            return self._tail.export(self._calls)

    def texts(self) -> list[str]:
        return list(effects.texts_of(self.last))

    def digest(self) -> str:
        return digest_of_tensors(self.last)

    def run_hook(self, action: str, is_first: bool) -> None:
        pass

    def settle(self, seed: int, snapshot: Snapshot | None) -> None:
        shuffles, self.heads.seed = self.heads.shuffles, derive(seed, self._name)
        if snapshot is None:
            with tf.device("CPU"):
                for shuffle in shuffles:
                    shuffle.first = internals.iterators_opened_on(shuffle.dataset)
            self._opened = [shuffle.first + 1 for shuffle in shuffles]
        else:
            for shuffle, saved in zip(shuffles, snapshot.get("shuffles", []), strict=False):
                shuffle.first, shuffle.stride = saved
        self._cursor.close()

    def snapshot(self) -> Snapshot:
        return {"shuffles": [[shuffle.first, shuffle.stride] for shuffle in self.heads.shuffles]}

    def close(self, rounds: int) -> None:
        self._cursor.close()
        opened, self._opened = self._opened, []
        with tf.device("CPU"):
            for shuffle, count in zip(self.heads.shuffles, opened, strict=False):
                for _ in range(count, shuffle.first + rounds * shuffle.stride):
                    iter(shuffle.dataset)

    @functools.cached_property
    def _tail(self) -> Tail:
        def flat(key: Any, *element: Any) -> Any:
            assert self._cut.tail
            elements = tf.data.Dataset.from_tensors(internals.from_flat(self._element_spec, list(element)))
            return tf.data.experimental.to_variant(self._cut.tail(elements, key))

        specs = [tf.TensorSpec((), tf.int64), *internals.flat_specs(self._element_spec)]
        with tf.device("CPU"):
            self._function = tf.function(flat, autograph=False).get_concrete_function(*specs)
        types = [
            self.layout.specs[self._leaf_order.index(n)].dtype.name for n in range(len(self._leaf_order))
        ]
        settings = {"element": self._kinds, "types": types, "leaf_order": self._leaf_order}
        settings |= {"threads": self._cutter.threads}  # type: ignore[dict-item]
        return Tail(self._function.name.decode(), self._function.captured_inputs, settings)

    def _explained(self, error: Any, order: Order) -> Any:
        where = str(order.settings["place"])
        if self._cut.rows and (found := self._first_failing_row(order)):
            row, values, error = found
            texts = [each.numpy() for each in values if each.dtype == tf.string and each.shape == ()]
            names = [text.decode() for text in texts if len(text) < 300 and text.isascii()]
            where = f"row {row} of {where}" + (f", which is {names[0]!r}" if names else "")
        if frames := _frames_that_made(error, self._cut.maps):
            error.add_note(f"The operation that failed was made here:\n{frames}")
        error.add_note(f"The {self._name} input failed in {where}.")
        return error

    def _first_failing_row(self, order: Order) -> tuple[int, list[Any], Any] | None:
        assert self._cut.rows
        with tf.device("CPU"):
            rows = rows_of(internals.from_flat(self._element_spec, order.element))
            first_key = first_row_key(tf.constant(order.settings["key"], tf.int64))
            for row, values in enumerate(rows):
                try:
                    self._cut.rows(rows.skip(row).take(1), first_key + row).get_single_element()
                except tf.errors.OpError as error:
                    return (
                        row,
                        [each for each in tf.nest.flatten(values) if isinstance(each, tf.Tensor)],
                        error,
                    )
        return None


def digest_of_tensors(last: Step) -> str:
    """Without text: a path may name the worker's own folder."""
    tensors = [each for step in steps_of(last) for each in step.settings.get("tensors", [])]
    return digest_of([np.asarray(each) for each in tensors if each.dtype.is_numeric])


def _leaf_order(spec: Any) -> list[int]:
    """Where each of Keras's leaves is among tf.data's. They differ for an OrderedDict."""
    numbers = internals.nest.pack_sequence_as(spec, range(len(internals.nest.flatten(spec))))
    return leaves_of(numbers)


def _has_cache_and_an_end(steps: list[Step]) -> bool:
    is_endless = any(step.kind == "repeat" and int(step.settings["count"]) < 0 for step in steps)
    return any(step.kind == "cache" for step in steps) and not is_endless


def _frames_that_made(error: Any, maps: tuple[Step, ...]) -> str:
    """The user's own frames of the op that the error names."""
    named = re.findall(r"\{\{node (\S+?)\}\}|Detected at node '?([^\s']+)", error.message)
    names = [name for pair in named for name in pair if name]
    for op in (op for step in maps for op in step.functions[0].graph.get_operations()):
        if any(name == op.name or name.endswith(f"/{op.name}") for name in names):
            frames = [each for each in op.traceback if not re.search(r"/(tensorflow|keras)/", each.filename)]
            summaries = [traceback.FrameSummary(each.filename, each.lineno, each.name) for each in frames]
            return "".join(traceback.format_list(summaries[-8:])).rstrip()
    return ""


def _describe(cut: Cut, steps: list[Step]) -> str:
    unsaid = ("prefetch", "with_options", "assert_cardinality", "restructure", "batch", "padded_batch")
    in_head = dict.fromkeys(step.kind for step in steps if step not in cut.maps and step.kind not in unsaid)
    if cut.tail is None:
        why = f"no map follows its {cut.barriers[-1]}" if cut.barriers else "it has no map"
        return f"is all head ({', '.join(in_head)}), since {why}"
    in_tail = [step.kind for step in steps if step in cut.maps or step.kind in ("batch", "padded_batch")]
    clause = f"is cut into a head ({', '.join(in_head)}) and a tail ({', '.join(in_tail)})"
    if cut.barriers:
        clause += f"; the chief runs the maps before its {cut.barriers[-1]}"
    if any(map(has_open_cycle, steps)):
        clause += f"; its interleave has no cycle_length, and gets {DEFAULT_CYCLE_LENGTH} on every node"
    return clause
