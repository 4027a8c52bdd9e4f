"""A tf.data pipeline that has been cut."""

import contextlib
import queue
import re
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.data import internals, state
from elastrain.data.cursor import Cursor
from elastrain.data.cutting import Cut, Cutter, first_row_key, rows_of
from elastrain.data.generators import Generators
from elastrain.data.head import DEFAULT_CYCLE_LENGTH, has_open_cycle, steps_of
from elastrain.data.internals import Step
from elastrain.data.source import PAST_THE_END, Order, Piece, Uncuttable, position_of
from elastrain.training.batches import Layout, Leaves, Place, digest_of_arrays, leaves_of
from elastrain.training.fit_call import Input
from elastrain.training.internals import call_flat
from elastrain.training.seeds import derive

_SPAN = tf.TensorSpec([3], tf.int64)
"""A batch's key, its first row and the end of its rows."""


class Pipeline:
    has_epoch_hooks = False

    def __init__(self, given: Input, name: str, generators: Generators) -> None:
        """Raises Uncuttable."""
        dataset = given.x
        if given.class_weight:
            dataset = dataset.map(internals.make_class_weight_map_fn(given.class_weight))
        if not all(type(spec) is tf.TensorSpec for spec in leaves_of(dataset.element_spec)):
            raise Uncuttable("it is ragged or sparse, or has a part that is None")
        self._name = name
        self.layout = Layout.of(dataset.element_spec)
        self.count: int | None = count if (count := int(dataset.cardinality())) >= 0 else None
        last = internals.step_of(dataset)
        self._steps = list(steps_of(last))
        with tf.device("CPU"):
            self._cutter = Cutter(last, 1 if given.steps or self.count is None else 2, generators)
            self._cut = cut = self._cutter.cut
            self._cursor = Cursor(cut.head, _has_cache_and_an_end(self._steps))
            self._whole = self._trace(self._whole_batch) if cut.tail else None
            self._some = self._trace(self._some_rows) if cut.only_stacks else None
        self._idle_lanes: queue.LifoQueue[_Lane] = queue.LifoQueue()
        self._order = _leaf_order(dataset.element_spec)
        self.lanes = self._cutter.lanes
        self.has_tail, self.makes_rows = cut.tail is not None, cut.only_stacks
        self.python_code = [each for step in cut.maps for each in state.python_functions(step.functions[0])]
        self.cut = _describe(cut, self._steps)

    def make(self, order: Order) -> Piece:
        place = order.place
        try:
            element = self._cursor.element(place.round, place.index)
        except tf.errors.OpError as error:
            error.add_note(f"The {self._name} input failed in {position_of(place)}.")
            raise
        if element is None:
            return PAST_THE_END
        key = derive(order.seed, self._name, place.round, place.index)
        try:
            if not self.makes_rows:
                arrays = (
                    self._run(self._whole, element, (key, 0, 0)) if self._whole else self._arrays(element)
                )
                return Piece(arrays, max(len(np.atleast_1d(arrays[0])), 1))
            rows = _rows_in(element)
            start, stop = order.share.span(rows)
            return Piece(self._run(self._some, element, (key, start, stop)) if start < stop else [], rows)
        except tf.errors.OpError as error:
            raise self._explained(error, element, key, place) from None

    def keep_up(self, place: Place) -> None:
        with contextlib.suppress(tf.errors.OpError):  # whoever makes that batch will report it
            self._cursor.keep_up(place.round, place.index)

    def end_epoch(self, seed: int, epoch: int) -> None:
        pass

    def digest(self) -> str:
        """Without text: a path may name the worker's own folder."""
        tensors = [each for step in self._steps for each in step.settings.get("tensors", [])]
        return digest_of_arrays([np.asarray(each) for each in tensors if each.dtype.is_numeric])

    # The tail

    def _trace(self, build: Callable[..., Any]) -> Any:
        """A function from a span and an element of the head to a dataset."""

        def flat(span: Any, *element: Any) -> Any:
            made = build(internals.from_flat(self._cursor.spec, list(element)), *tf.unstack(span))
            return tf.data.experimental.to_variant(made)

        specs = internals.flat_specs(self._cursor.spec)
        return tf.function(flat, autograph=False).get_concrete_function(_SPAN, *specs)

    def _whole_batch(self, element: Any, key: Any, start: Any, stop: Any) -> Any:
        assert self._cut.tail
        return self._cut.tail(tf.data.Dataset.from_tensors(element), key)

    def _some_rows(self, window: Any, key: Any, start: Any, stop: Any) -> Any:
        return self._rows_apart(window, key, start, stop).batch(stop - start)

    def _rows_apart(self, window: Any, key: Any, start: Any, stop: Any) -> Any:
        assert self._cut.rows
        return self._cut.rows(rows_of(window).take(stop).skip(start), first_row_key(key) + start)

    def _run(self, tail: Any, element: list[Any], span: tuple[int, int, int]) -> Leaves:
        with tf.device("CPU"):
            try:
                lane = self._idle_lanes.get_nowait()
            except queue.Empty:
                lane = _Lane(self.layout, self._order, self._cutter.threads)
            made = lane.first_of(call_flat(tail, [tf.constant(span, tf.int64), *element]))
        self._idle_lanes.put(lane)  # not after an error, which leaves it inside the batch that failed
        return self._arrays(made)

    def _arrays(self, flat: list[Any]) -> Leaves:
        tensors = [flat[index] for index in self._order]
        return [np.asarray(each.numpy() if each.dtype == tf.string else each) for each in tensors]

    # Errors

    def _explained(self, error: Any, element: list[Any], key: int, place: Place) -> Any:
        where = position_of(place)
        if self._cut.rows and (found := self._first_failing_row(element, key)):
            row, values, error = found
            texts = [each.numpy() for each in values if each.dtype == tf.string and each.shape == ()]
            names = [text.decode() for text in texts if len(text) < 300 and text.isascii()]
            where = f"row {row} of {where}" + (f", which is {names[0]!r}" if names else "")
        if frames := _frames_that_made(error, self._cut.maps):
            error.add_note(f"The operation that failed was made here:\n{frames}")
        error.add_note(f"The {self._name} input failed in {where}.")
        return error

    def _first_failing_row(self, element: list[Any], key: int) -> tuple[int, list[Any], Any] | None:
        with tf.device("CPU"):
            window = internals.from_flat(self._cursor.spec, element)
            for row, values in enumerate(rows_of(window)):
                span = tf.unstack(tf.constant([key, row, row + 1], tf.int64))
                try:
                    self._rows_apart(window, *span).get_single_element()
                except tf.errors.OpError as error:
                    return (
                        row,
                        [each for each in tf.nest.flatten(values) if isinstance(each, tf.Tensor)],
                        error,
                    )
        return None


class _Lane:
    """A lasting iterator over whatever dataset is put in its slot.

    A new iterator would optimize the script's functions again. And for deterministic kernels TensorFlow would
    make each map sequential that reads files, since it cannot know that nothing here depends on their order.
    """

    def __init__(self, layout: Layout, order: list[int], threads: int) -> None:
        spec = tuple(layout.specs[order.index(index)] for index in range(len(order)))
        self._slot = slot = tf.raw_ops.VarHandleOp(
            dtype=tf.variant, shape=(), shared_name=internals.ANONYMOUS
        )

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def content(_: Any) -> Any:
            variant = tf.raw_ops.ReadVariableOp(resource=slot, dtype=tf.variant)
            return tf.data.experimental.from_variant(variant, spec)

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.experimental_warm_start = False
        options.threading.private_threadpool_size = threads  # a slow read must not hold a thread of the step
        self._iterator = iter(
            tf.data.Dataset.from_tensors(0).repeat().flat_map(content).with_options(options)
        )

    def first_of(self, variant: Any) -> list[Any]:
        tf.raw_ops.AssignVariableOp(resource=self._slot, value=variant)
        flat = internals.next_flat(self._iterator)
        assert flat is not None
        return flat


def _rows_in(window: list[Any]) -> int:
    return int(tf.raw_ops.DatasetCardinality(input_dataset=window[0]))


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
        clause += f"; every process repeats the maps before its {cut.barriers[-1]}"
    if any(map(has_open_cycle, steps)):
        clause += f"; its interleave has no cycle_length, and gets {DEFAULT_CYCLE_LENGTH} on every node"
    return clause
