"""Batches that can only be read in order: generators, and whatever else cannot be cut.

Only the chief reads them, so a resize cannot disturb them and nothing is prepared twice. Their state cannot
be saved. So a checkpoint holds a log of the reads, which a resumed job repeats.
"""

import contextlib
import itertools
import random
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.data.generators import Generators
from elastrain.data.scaling import Meter
from elastrain.training import graphs, internals, randomness
from elastrain.training.batches import WHOLE, Batch, Layout, Place, Share, digest_of_arrays, leaves_of
from elastrain.training.fit_call import Input, NotElastic
from elastrain.training.seeds import derive


class ReadLog:
    """One for training and validation together, since two pipelines can share a shuffle."""

    def __init__(self) -> None:
        self.entries: list[list[Any]] = []
        self.streams: dict[str, StreamedBatches] = {}
        self.last_batch: Batch | None = None

    def note(self, stream: str, action: str, round_number: int = 0, index: int = 0) -> None:
        """Reads that follow each other share an entry: its first index, and how many."""
        last = self.entries[-1] if self.entries else None
        if action == "read" and last and last[:3] == [stream, action, round_number]:
            self.entries[-1] = [*last[:4], last[4] + 1]
        else:
            self.entries.append([stream, action, round_number, index, 1])

    def digest_of_last_batch(self) -> str:
        return digest_of_arrays(self.last_batch.arrays) if self.last_batch else ""

    def can_repeat(self, entries: list[list[Any]]) -> bool:
        return all(name in self.streams for name, *_ in entries)

    def repeat(self, entries: list[list[Any]], seed: int) -> None:
        for name, action, round_number, first, count in entries:
            stream = self.streams[name]
            if action == "read":
                for index in range(first, first + count):
                    stream.batch(seed, Place(0, 0, round_number, index))
            elif action == "begin":
                stream.begin_epoch(seed)
            else:
                stream.end_epoch(seed, 0)


class StreamedBatches:
    is_addressable = False

    def __init__(
        self, given: Input, name: str, log: ReadLog, exact: bool, shared: Generators, meter: Meter
    ) -> None:
        self._name, self._log, self._shared, self._meter = name, log, shared, meter
        self._has_steps = bool(given.steps)
        self._is_dataset = isinstance(given.x, tf.data.Dataset)
        # The adapter takes the first batches out of a generator, so plain Keras would need it from here on.
        self._adapter = given.x = internals.adapter_for(given, in_parallel=not exact)
        if not internals.is_repeatable(self._adapter):
            raise NotElastic("its input is of a kind that cannot be read again in the same order")
        dataset = self._adapter.get_tf_dataset()
        specs = dataset.element_spec
        nodes = (node for function in internals.functions_of(dataset) for node in graphs.nodes_of(function))
        if any(node.op in randomness.STATEFUL_RANDOM_OPS for node in nodes):
            print(
                f"elastrain: the {name} dataset calls tf.random or tf.image.random_*. Under a global seed, "
                "which every job has, TensorFlow repeats those draws in each epoch. "
                "Keras's random layers do not.",
                file=sys.stderr,
            )
        if not all(type(spec) is tf.TensorSpec for spec in leaves_of(specs)):
            raise NotElastic("its input is ragged or sparse, or has a part that is None")
        self.layout = Layout.of(specs)
        self.count: int | None = self._adapter.num_batches
        self._generators: tuple[Any, Any] | None = None
        self._round = -1
        self._iterator: Iterator[Any] = iter(())
        self._begun: Iterator[Any] | None = None
        self._sample: Batch | None = None
        log.streams[name] = self

    def batch(self, seed: int, place: Place, share: Share = WHOLE) -> Batch | None:
        round_number, index, began = place.round, place.index, time.monotonic()
        self._log.note(self._name, "read", round_number, index)
        with self._shared.reserved(), self._own_generators(seed):
            if round_number != self._round:
                self._round, self._iterator, self._begun = round_number, self._begun or self._open(), None
            batch = self._as_batch(next(self._iterator, None))
            if self._is_dataset and index + 1 == self.count:
                next(self._iterator, None)  # a cache is kept only once its end has been seen
                if not self._has_steps:
                    self._open()  # as Keras does, so that a seeded shuffle gives the same orders as there
        self._meter.note(time.monotonic() - began, 0.0)
        self._log.last_batch = batch or self._log.last_batch
        return batch

    def begin_epoch(self, seed: int) -> None:
        is_first = self._generators is None
        self._log.note(self._name, "begin")
        with self._shared.reserved(), self._own_generators(seed):
            # Keras ends an epoch before it begins the first, and some datasets shuffle only there.
            if is_first:
                self._adapter.on_epoch_end()
            self._adapter.on_epoch_begin()

    def end_epoch(self, seed: int, epoch: int) -> None:
        self._log.note(self._name, "end")
        with self._shared.reserved(), self._own_generators(seed):
            self._adapter.on_epoch_end()

    def sample(self) -> Batch:
        if self._sample is None:
            iterator = self._open()
            first = next(iterator, None)
            if self._is_dataset:  # each new iterator would move its shuffle on
                self._begun = itertools.chain([first], iterator)
            self._sample = self._as_batch(first)
        if self._sample is None:
            raise NotElastic("its input is empty")
        return self._sample

    def fingerprint(self) -> str:
        return self.layout.fingerprint()

    def _open(self) -> Iterator[Any]:
        adapter = self._adapter
        batches: Iterable[Any] = (
            adapter.get_tf_dataset() if self._is_dataset else adapter.get_numpy_iterator()
        )
        return iter(batches)

    def _as_batch(self, data: Any) -> Batch | None:
        if data is None:
            return None
        arrays = []
        for leaf, spec in zip(leaves_of(data), self.layout.specs, strict=True):
            arrays.append(np.asarray(leaf.numpy() if self._is_dataset else leaf, spec.dtype.as_numpy_dtype))
            if not spec.shape.is_compatible_with(arrays[-1].shape):
                raise ValueError(
                    f"A batch has shape {arrays[-1].shape}, where the first ones had {spec.shape}."
                )
        return Batch(arrays)

    @contextlib.contextmanager
    def _own_generators(self, seed: int) -> Iterator[None]:
        """Callbacks draw from the global generators too, and they do not run when the reads are repeated."""
        outer = random.getstate(), np.random.get_state()
        if self._generators is None:
            random.seed(derive(seed, self._name))
            np.random.seed(derive(seed, self._name) % 2**32)
        else:
            _set_generators(*self._generators)
        try:
            yield
        finally:
            self._generators = random.getstate(), np.random.get_state()
            _set_generators(*outer)


def _set_generators(python_state: Any, numpy_state: Any) -> None:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
