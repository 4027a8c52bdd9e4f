"""Inputs whose batches have an index already: Keras's PyDataset and Grain's MapDataset."""

import functools
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.data import internals
from elastrain.data.generators import Generators
from elastrain.data.source import PAST_THE_END, Order, Piece, Uncuttable, position_of
from elastrain.training.batches import WHOLE, Layout, Place, digest_of_arrays, leaves_of
from elastrain.training.fit_call import Input
from elastrain.training.seeds import derive

_MAX_LANES = 8
_GRAIN_LANES = 4


class EpochHasPassed(Exception):
    """A hook cannot be undone, so only a process that has not yet run it can make this batch."""


class Indexed:
    has_tail = True
    makes_rows = False

    def __init__(self, given: Input, name: str, generators: Generators) -> None:
        """Raises Uncuttable."""
        self._name, self._generators = name, generators
        self._standardize: Callable[[Any], Any]
        if isinstance(given.x, keras.utils.PyDataset):
            self._dataset = given.x
            self._standardize = internals.standardizer(given.x, given.class_weight)
            self._length: Callable[[], int | None] = lambda: self._dataset.num_batches
            self._shuffles = bool(given.shuffle)
            self.has_epoch_hooks = any(
                getattr(getattr(given.x, hook), "__func__", None) is not getattr(keras.utils.PyDataset, hook)
                for hook in ("on_epoch_begin", "on_epoch_end")
            )
            # One that asks for processes may not be safe on threads.
            self.lanes = 1 if given.x.use_multiprocessing else min(max(given.x.workers, 1), _MAX_LANES)
            self.cut = "is a PyDataset, which any process reads by index"
        else:
            if (dataset := internals.grain_by_index(given.x)) is None:
                raise Uncuttable("it is a Grain dataset that filters, or has steps that only iterate")
            self._dataset, self._standardize = dataset, keras.tree.lists_to_tuples
            self._length = lambda: None if len(dataset) == sys.maxsize else len(dataset)
            self._shuffles = self.has_epoch_hooks = False
            self.lanes = _GRAIN_LANES
            self.cut = "is a Grain dataset, which any process reads by index"
        self.count = self._length()
        self.python_code = (
            _with_parents(self._dataset) if internals.is_grain(self._dataset) else [self._dataset]
        )
        self._hooks_run = self._reading = 0
        self._changed = threading.Condition()

    @functools.cached_property
    def layout(self) -> Layout:
        """From the first two batches, as in Keras."""
        specs = internals.specs_of([self._item(0, 0, index) for index in range(min(self.count or 2, 2))])
        if not all(type(spec) is tf.TensorSpec for spec in leaves_of(specs)):
            raise Uncuttable("it is ragged or sparse, or has a part that is None")
        return Layout.of(specs)

    def make(self, order: Order) -> Piece:
        place = order.place
        with self._changed:
            if self.has_epoch_hooks and place.epoch >= 0:
                self._run_hooks(order.seed, 2 * place.epoch + 2)
                if self._hooks_run > 2 * place.epoch + 2:
                    raise EpochHasPassed
            self._reading += 1
        try:
            length = self._length()
            if length is not None and place.index >= length:
                return PAST_THE_END
            index = _shuffled(length, place.round)[place.index] if self._shuffles and length else place.index
            return self._piece(order, index)
        finally:
            with self._changed:
                self._reading -= 1
                self._changed.notify_all()

    def keep_up(self, place: Place) -> None:
        pass

    def end_epoch(self, seed: int, epoch: int) -> None:
        if self.has_epoch_hooks:
            with self._changed:
                self._run_hooks(seed, 2 * epoch + 3)

    def digest(self) -> str:
        return ""

    def require_independent_batches(self) -> None:
        """Some datasets shuffle themselves as their first or last batch is read."""

        def digest_of_middle() -> str:
            return digest_of_arrays(self._piece(Order(0, Place(-1, 0, 0, 0), WHOLE), count // 2).arrays)

        if (count := self.count or 0) > 1 and isinstance(self._dataset, keras.utils.PyDataset):
            before = digest_of_middle()
            for index in (0, count - 1):
                self._item(0, 1, index)
            if digest_of_middle() != before:
                raise Uncuttable("its Python code keeps state: reading some batches changed another")

    def _piece(self, order: Order, index: int) -> Piece:
        arrays = []
        try:
            leaves = leaves_of(self._item(order.seed, order.place.round, index))
            for leaf, spec in zip(leaves, self.layout.specs, strict=True):
                # A copy, since the dataset may fill the same buffer again while this batch waits its turn.
                arrays.append(np.array(leaf, spec.dtype.as_numpy_dtype))
                if not spec.shape.is_compatible_with(arrays[-1].shape):
                    raise ValueError(
                        f"A batch has shape {arrays[-1].shape}, where the first ones had {spec.shape}."
                    )
        except Exception as error:
            error.add_note(
                f"The {self._name} input failed at index {index}, which is {position_of(order.place)}."
            )
            raise
        return Piece(arrays, max(len(arrays[0]), 1))

    def _item(self, seed: int, round_number: int, index: int) -> Any:
        key = derive(seed, self._name, round_number, index)
        return self._standardize(self._generators.call(key, self._dataset.__getitem__, index))

    def _run_hooks(self, seed: int, count: int) -> None:
        """They alternate, and Keras ends an epoch before it begins the first."""
        self._changed.wait_for(lambda: self._hooks_run >= count or not self._reading)
        while self._hooks_run < count:
            with self._generators.seeded(derive(seed, self._name, "hook", self._hooks_run)):
                self._dataset.on_epoch_begin() if self._hooks_run % 2 else self._dataset.on_epoch_end()
            self._hooks_run += 1


def _with_parents(grain_dataset: Any) -> list[Any]:
    return [grain_dataset, *(each for parent in grain_dataset.parents for each in _with_parents(parent))]


@functools.lru_cache(4)
def _shuffled(length: int, round_number: int) -> list[int]:
    """In the order of plain Keras."""
    indexes = list(range(length))
    random.Random(round_number + 1).shuffle(indexes)
    return indexes
