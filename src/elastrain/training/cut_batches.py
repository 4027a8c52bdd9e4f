"""Batches of an input that has been cut: they are made ahead of time, by whichever process has room."""

import numpy as np

from elastrain.data.course import Course
from elastrain.data.feed import Feed
from elastrain.data.opening import Opened
from elastrain.data.remotes import Remotes
from elastrain.data.scaling import Meter
from elastrain.data.source import Order
from elastrain.training.batches import WHOLE, Batch, Place, Share


class CutBatches:
    def __init__(self, opened: Opened, course: Course, remotes: Remotes, meter: Meter) -> None:
        self._opened, self._source = opened, opened.source
        self._feed = Feed(opened, course, remotes, meter)
        self.layout, self.count = self._source.layout, self._source.count
        self.is_addressable = self._source.makes_rows

    def batch(self, seed: int, place: Place, share: Share = WHOLE) -> Batch | None:
        piece = self._feed.take(Order(seed, place, share))
        if not piece.batch_rows:
            return None
        if share == WHOLE:
            return Batch(piece.arrays)
        return Batch(piece.arrays, np.arange(piece.batch_rows) - share.span(piece.batch_rows)[0])

    def begin_epoch(self, seed: int) -> None:
        """Its hooks run when the first batch is asked for, as in every other process."""

    def end_epoch(self, seed: int, epoch: int) -> None:
        self._source.end_epoch(seed, epoch)

    def sample(self) -> Batch:
        return Batch(self._opened.sample.arrays)

    def fingerprint(self) -> str:
        """A worker whose rows differ can still be sent the chief's, so the content is compared apart."""
        return self.layout.fingerprint()

    def close(self) -> None:
        self._feed.close()
