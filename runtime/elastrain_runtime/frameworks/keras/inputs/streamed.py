"""Batches that can only be read in order: generators, and whatever else cannot be cut.

The chief reads them as plain Keras would. Their state cannot be saved, so a resumed job repeats the reads.
"""

import contextlib
import inspect
import time
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from elastrain_runtime.core.errors import NotElastic
from elastrain_runtime.core.link import Array
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.pickling import Pickled, modules_of_the_script
from elastrain_runtime.data.recipe import digest_of
from elastrain_runtime.frameworks.keras.inputs import effects, file_caches, internals
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Input, Layout, Place, is_dense, leaves_of
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable, steps_of
from elastrain_runtime.frameworks.keras.inputs.head import Heads
from elastrain_runtime.frameworks.keras.inputs.pickling import rule
from elastrain_runtime.frameworks.keras.inputs.pipeline import digest_of_tensors
from elastrain_runtime.frameworks.keras.inputs.reader import Reader, Setting
from elastrain_runtime.frameworks.keras.tensors import array_of


class Streamed(Reader):
    runs_python = True

    def __init__(self, given: Input, why: str, name: str, setting: Setting) -> None:
        """Raises NotElastic, or what Keras raises for an input that it cannot read."""
        super().__init__(name, setting)
        self.sentence = f"The chief alone reads the {name} input, in order, because {why}."
        self._has_steps, self._dataset = bool(given.steps), None
        script_gave = given.x
        # The adapter takes the first batches out of a generator, so plain Keras would need it from here on.
        self._adapter = given.x = internals.adapter_for(given, in_parallel=not setting.exact)
        if not internals.is_repeatable(self._adapter):
            raise NotElastic("its input is of a kind that cannot be read again in the same order")
        dataset = self._adapter.get_tf_dataset()
        if not is_dense(dataset.element_spec):
            raise NotElastic("its input is ragged or sparse, or has a part that is None")
        self.layout, self.count = Layout.of(dataset.element_spec), self._adapter.num_batches
        self.marks = {"number of batches": self.count}
        self.is_keyed = False
        self._caches: list[str] = []
        if isinstance(script_gave, tf.data.Dataset):
            self._open_pipeline(dataset)
        else:
            self.files.add(_texts_in(script_gave))
        self._claims = contextlib.ExitStack()
        self._round, self._has_begun = -1, False
        self._iterator: Iterator[Any] = iter(())
        self._last: list[Array] = []

    def batch(self, place: Place) -> Batch | None:
        began = time.monotonic()
        with self.setting.log.noting(self.name, "read", place.round, place.index):
            if place.round != self._round:
                self._iterator = iter(())  # a cache lets go of its file only when its reader is gone
                self._round, self._iterator = place.round, self._open()
            if (data := next(self._iterator, None)) is not None:
                is_tensors = self._dataset is not None
                self._last = (
                    list(map(array_of, leaves_of(data))) if is_tensors else self.layout.arrays_of(data)
                )
            if self._dataset is not None and place.index + 1 == self.count:
                next(self._iterator, None)  # a cache is kept only once its end has been seen
                if not self._has_steps:
                    self._open()  # as Keras does, so that a seeded shuffle gives the same orders as there
        self.setting.meter.note(time.monotonic() - began, 0.0)
        return None if data is None else Batch(self._last)

    def begin_epoch(self) -> None:
        with self.setting.log.noting(self.name, "begin"):
            # Keras ends an epoch before it begins the first, and before each validation.
            if not self._has_begun or self.name == "validation":
                self._adapter.on_epoch_end()
            self._adapter.on_epoch_begin()
        self._has_begun = True

    def end_epoch(self, epoch: int) -> None:
        with self.setting.log.noting(self.name, "end"):
            self._adapter.on_epoch_end()

    def proof(self) -> str:
        return digest_of(self._last) if self._last and self.setting.exact else ""

    def close(self) -> None:
        self._iterator = iter(())
        self._claims.close()

    def _open_pipeline(self, dataset: Any) -> None:
        last = internals.step_of(dataset)
        heads = Heads(1, self.setting.script_is_seeded, [])
        heads.seed = derive(self.setting.seed, self.name)
        try:
            with tf.device("CPU"):
                self._dataset = heads.for_reading_in_order(last)
        except Uncuttable as why:
            self._dataset = dataset
            self.sentence += f" Its random draws are the same in each epoch, because {why}."
        self.is_keyed = self._dataset is not last.dataset and self._dataset is not dataset
        if self.is_keyed:
            self._dataset = self._dataset.with_options(dataset.options())
        names = (step.settings["filename"].numpy() for step in steps_of(last) if step.kind == "cache")
        self._caches = [name.decode() for name in names if name]
        self.marks["data"] = digest_of_tensors(last)
        self.files.add([*effects.texts_of(last), *_texts_in(effects.python_of(last))])

    def _open(self) -> Iterator[Any]:
        while self._caches:
            file_caches.claim(self._caches.pop(), self._claims)
        batches: Iterable[Any] = (
            self._adapter.get_numpy_iterator() if self._dataset is None else self._dataset
        )
        return iter(batches)


def _texts_in(thing: Any) -> list[str]:
    """A running generator cannot be pickled, but the values of its variables can."""
    if inspect.isgenerator(thing):
        thing = inspect.getgeneratorlocals(thing)
    return Pickled(thing, rule, modules_of_the_script(), whole=False).texts()
