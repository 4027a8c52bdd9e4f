"""Inputs whose batches have an index already: Keras's PyDataset and Grain's MapDataset."""

import functools
import math
import random
import sys
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.code import Copy, Original
from elastrain_runtime.data.recipe import Make, Order
from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Layout, Place, is_dense
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable
from elastrain_runtime.frameworks.keras.inputs.pickling import rule
from elastrain_runtime.frameworks.keras.inputs.reader import Snapshot

_MAX_LANES = 8
_GRAIN_LANES = 4


class Indexed:
    loader = f"{__name__}:load"
    layout: Layout

    def __init__(self, given: Input, name: str) -> None:
        """Raises Uncuttable."""
        self._name, self._steps = name, given.steps
        self._code: Original | Copy | None = None
        if isinstance(given.x, keras.utils.PyDataset):
            self._dataset, self._shuffles = given.x, bool(given.shuffle)
            self.has_epoch_hooks = any(
                getattr(getattr(given.x, hook), "__func__", None) is not getattr(keras.utils.PyDataset, hook)
                for hook in ("on_epoch_begin", "on_epoch_end")
            )
            # One that asks for processes may not be safe on threads.
            self.lanes = 1 if given.x.use_multiprocessing else min(max(given.x.workers, 1), _MAX_LANES)
            self.cut = "is a PyDataset, which any worker reads by index"
        else:
            if (dataset := internals.grain_by_index(given.x)) is None:
                raise Uncuttable("it is a Grain dataset that filters, or has steps that only iterate")
            self._dataset, self._shuffles, self.has_epoch_hooks = dataset, False, False
            self.lanes, self.cut = _GRAIN_LANES, "is a Grain dataset, which any worker reads by index"
        self.python = self._dataset, given.class_weight
        self.count = self._length = _length_of(self._dataset)

    def use(self, code: Original | Copy) -> None:
        is_first, self._code, self._length = self._code is None, code, _length_of(code.root[0])
        if is_first:  # from the first two batches, as in Keras
            indexes = range(min(2 if self.count is None else self.count, 2))
            specs = internals.specs_of([_item(code, derive(0, self._name, 0, n), n) for n in indexes])
            if not is_dense(specs):
                raise Uncuttable("it is ragged or sparse, or has a part that is None")
            self.layout = Layout.of(specs)

    def order(self, seed: int, place: Place) -> Order | None:
        length, index = self._length, place.index
        if length is not None and index >= length:
            return None
        if self._shuffles and length:
            index = _shuffled(length, place.round * math.ceil(length / (self._steps or length)))[index]
        key = derive(seed, self._name, place.round, index)
        is_at_an_end = not {0, (length or 0) - 1}.isdisjoint((index, place.index))
        return Order({"key": key, "index": index, "is_at_an_end": is_at_an_end, "place": place}, [])

    def trial(self) -> Order | None:
        return self.order(0, Place(0, 0, 0, 0))

    def make(self, order: Order) -> list[Array]:
        assert self._code
        try:
            return _make(self._code, self.layout, order)
        except Exception as error:
            index, place = order.settings["index"], order.settings["place"]
            error.add_note(f"The {self._name} input failed at index {index}, which is {place}.")
            raise

    def for_sending(self, order: Order) -> Order:
        return order

    def export(self) -> tuple[Header, dict[str, Array]]:
        return {"specs": [(spec.shape.as_list(), spec.dtype.name) for spec in self.layout.specs]}, {}

    def run_hook(self, action: str, is_first: bool) -> None:
        """Keras ends an epoch before it begins the first, and before each validation."""
        if action == "end" or is_first or self._name == "validation":
            self._dataset.on_epoch_end()
        if action == "begin":
            self._dataset.on_epoch_begin()

    def texts(self) -> list[str]:
        return []

    def digest(self) -> str:
        return ""

    def settle(self, seed: int, snapshot: Snapshot | None) -> None:
        pass

    def snapshot(self) -> Snapshot:
        return {}

    def close(self, rounds: int) -> None:
        pass


def load(settings: Header, parts: dict[str, Array]) -> Make:
    """What another worker runs."""
    layout = Layout.of([tf.TensorSpec(*each) for each in settings["specs"]])
    return functools.partial(_make, Copy(settings, parts, rule), layout)


def _make(code: Original | Copy, layout: Layout, order: Order) -> list[Array]:
    batch = layout.arrays_of(_item(code, order.settings["key"], order.settings["index"]))
    if isinstance(code, Copy):
        code.require_unchanged(surely=order.settings["is_at_an_end"])
    return batch


def _item(code: Original | Copy, key: int, index: int) -> Any:
    dataset, class_weight = code.root
    item = code.call(key, dataset.__getitem__, index)
    if isinstance(dataset, keras.utils.PyDataset):
        return internals.standardized(item, class_weight)
    return keras.tree.lists_to_tuples(item)


def _length_of(dataset: Any) -> int | None:
    if isinstance(dataset, keras.utils.PyDataset):
        return None if (length := dataset.num_batches) is None else int(length)
    return None if len(dataset) == sys.maxsize else len(dataset)


@functools.lru_cache(4)
def _shuffled(length: int, epochs_before: int) -> list[int]:
    """In the order of plain Keras."""
    indexes = list(range(length))
    random.Random(epochs_before + 1).shuffle(indexes)
    return indexes
