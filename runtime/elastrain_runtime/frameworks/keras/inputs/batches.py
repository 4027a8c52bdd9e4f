"""An input as the script gives it, a batch, and what training needs from wherever batches come from."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.core.link import Array
from elastrain_runtime.data.place import Place

__all__ = ["Batch", "Batches", "Input", "Layout", "Place", "is_dense", "leaves_of"]


@dataclass
class Input:
    x: Any
    y: Any
    sample_weight: Any
    batch_size: int | None
    steps: int | None
    class_weight: Any = None
    shuffle: Any = False

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps <= 0:  # Keras reads to the end
            self.steps = None


@dataclass(frozen=True)
class Layout:
    """How a batch's arrays nest, and their types."""

    structure: Any
    specs: list[Any]
    """The number of rows is left open, so that one trace serves every part of every batch."""
    batch_size: int | None
    """If the input promises that every batch has so many rows, as under `drop_remainder`."""

    @classmethod
    def of(cls, nested_specs: Any) -> Self:
        given = leaves_of(nested_specs)
        specs = [tf.TensorSpec((None, *s.shape[1:]) if s.shape.rank else s.shape, s.dtype) for s in given]
        sizes = {spec.shape[0] for spec in given if spec.shape.rank} - {None}
        return cls(nested_specs, specs, sizes.pop() if len(sizes) == 1 else None)

    def pack(self, leaves: Any) -> Any:
        remaining = iter(leaves)
        return keras.tree.map_structure(
            lambda leaf: None if leaf is None else next(remaining), self.structure
        )

    def arrays_of(self, batch: Any) -> list[Array]:
        """Copies, since the script may fill the same buffer again while this batch waits its turn."""
        arrays = []
        for leaf, spec in zip(leaves_of(batch), self.specs, strict=True):
            is_text = spec.dtype == tf.string
            content = tf.constant(leaf, tf.string).numpy() if is_text else leaf
            arrays.append(np.array(content, spec.dtype.as_numpy_dtype))
            if not spec.shape.is_compatible_with(arrays[-1].shape):
                raise ValueError(
                    f"A batch has shape {arrays[-1].shape}, where the first ones had {spec.shape}."
                )
        return arrays


@dataclass(frozen=True)
class Batch:
    arrays: list[Array]
    """Text is in arrays of objects, as bytes. They may be read-only."""

    def __len__(self) -> int:
        return len(self.arrays[0])

    @property
    def has_rows(self) -> bool:
        """Whether all of its arrays can be cut along the same first axis."""
        return all(array.ndim and len(array) == len(self.arrays[0]) for array in self.arrays)


class Batches(Protocol):
    layout: Layout
    count: int | None
    """Batches in a round, if that is known."""

    def batch(self, place: Place) -> Batch | None:
        """None past the end of the round. Each is asked for once, in order."""

    def begin_epoch(self) -> None: ...

    def end_epoch(self, epoch: int) -> None: ...


def leaves_of(nested: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nested) if leaf is not None]


def is_dense(nested_specs: Any) -> bool:
    return all(type(spec) is tf.TensorSpec for spec in leaves_of(nested_specs))
