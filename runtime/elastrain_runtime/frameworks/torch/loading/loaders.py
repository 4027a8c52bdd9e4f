"""All the DataLoaders of the chief, and the passes that the present epoch of training has begun."""

import contextlib
import copy
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.scaling import Meter
from elastrain_runtime.frameworks.torch.loading.passes import Lasting, Pass, Record


class Loaders:
    def __init__(self, stock_iterator: Callable[[Any], Iterator[Any]]) -> None:
        self.stock_iterator = stock_iterator
        self.makers, self.meter = Makers(), Meter()
        self.records: list[Record] = []
        self.mismatch = ""
        """How a replay has differed, as a clause."""
        self.on_first_batch: Callable[[], None] = lambda: None
        """Of an epoch of training."""
        self.rewind_the_data: Callable[[], None] = lambda: None
        self.refusals: list[str] = []
        """For each loader that there was at the latest pass, why data workers cannot help."""
        self.files_read: set[str] = set()
        """In any training call so far."""
        self._lasting: weakref.WeakKeyDictionary[Any, Lasting] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._to_replay: deque[Record] = deque()
        self._is_for_training = False

    def iterate(self, loader: Any) -> Pass:
        if loader not in self._lasting:
            self._lasting[loader] = Lasting(f"loader {next(self._numbers)}")
        # PyTorch draws its workers' seed in just this way, so the script's later draws stay the same.
        record = Record(
            int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        )
        if self._is_for_training:
            record = self._to_replay.popleft() if self._to_replay else record
            self.records.append(record)
        return Pass(loader, self._lasting[loader], record, self)

    def before_a_first_batch(self, record: Record) -> None:
        if self.records and record is self.records[0] and not record.delivered:
            self.on_first_batch()

    def note_step(self) -> None:
        self.refusals = [each.sharing.refusal for each in self._lasting.values()]

    @contextlib.contextmanager
    def for_training(self, *, begins_an_epoch: bool = False) -> Iterator[None]:
        """The passes that begin inside are those that a checkpoint keeps."""
        if begins_an_epoch:
            self.records = []
        before, self._is_for_training = self._is_for_training, True
        try:
            yield
        finally:
            self._is_for_training = before

    @contextlib.contextmanager
    def replaying(self, records: list[Record]) -> Iterator[None]:
        """Inside, these passes begin again. Most of the batches that they had delivered come as None."""
        self._to_replay, self.mismatch = deque(copy.deepcopy(records)), ""
        with self.for_training(begins_an_epoch=True):
            yield
        self._to_replay.clear()
