"""As much of a batch as tracing needs. A checkpoint keeps it, so that a resume traces the same step."""

from typing import NamedTuple, Self

import numpy as np

from elastrain_runtime.core.link import Array
from elastrain_runtime.frameworks.keras.cutting.rows import SIZES
from elastrain_runtime.frameworks.keras.inputs.batches import Batch

Shapes = tuple[tuple[int, ...], ...]


class Sample(NamedTuple):
    shapes: Shapes
    five_rows: list[Array]
    """Empty if the batch has no rows."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        picked = np.arange(SIZES[-1]) % len(batch) if batch.has_rows and len(batch) else None
        return cls(shapes_of(batch), [] if picked is None else [each[picked] for each in batch.arrays])

    @property
    def rows(self) -> int:
        return self.shapes[0][0]


def shapes_of(batch: Batch) -> Shapes:
    return tuple(each.shape for each in batch.arrays)
