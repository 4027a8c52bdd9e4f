"""What the core needs of a framework's arrays, so that they can stay on their device."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from elastrain_runtime.core.host_memory import Array, aligned_empty

Vector = Any
"""A framework's flat array. Nothing but its `Vectors` looks inside."""
Spec = tuple[int, str]
"""A vector's length, and the name of its type."""


class Vectors(Protocol):
    is_on_a_device: bool
    may_overwrite_parts: bool
    """Whether the sums that a part returns are memory that nothing else uses."""

    def add(self, one: Sequence[Vector], other: Sequence[Vector], in_place: bool) -> list[Vector]:
        """Each addition is an operation of its own, or a compiler would reorder them. It may reuse `one`."""

    def cut(self, vector: Vector, start: int, stop: int) -> Vector: ...

    def join(self, pieces: Sequence[Vector]) -> Vector: ...

    def to_host(self, values: Sequence[Any]) -> list[Array]:
        """Vectors, and also a part's inputs and rows."""

    def from_host(self, array: Array, spec: Spec) -> Vector: ...

    def empty(self, spec: Spec) -> Vector: ...

    def export(self, vectors: Sequence[Vector]) -> list[Any]:
        """DLPack capsules. It returns once the device has finished with the vectors."""


class HostVectors:
    """NumPy's arrays."""

    is_on_a_device = may_overwrite_parts = False

    def add(self, one: Sequence[Array], other: Sequence[Array], in_place: bool) -> list[Array]:
        totals = list(one) if in_place else [aligned_empty(each.shape, each.dtype) for each in one]
        with np.errstate(all="ignore"):  # infinities are how loss scaling learns that it has gone too far
            for left, right, total in zip(one, other, totals, strict=True):
                np.add(left, right, out=total)
        return totals

    def cut(self, vector: Array, start: int, stop: int) -> Array:
        return vector[start:stop]

    def join(self, pieces: Sequence[Array]) -> Array:
        return np.concatenate(pieces, out=aligned_empty(sum(map(len, pieces)), pieces[0].dtype))

    def to_host(self, values: Sequence[Array]) -> list[Array]:
        return list(values)

    def from_host(self, array: Array, spec: Spec) -> Array:
        return array

    def empty(self, spec: Spec) -> Array:
        return aligned_empty(*spec)

    def export(self, vectors: Sequence[Array]) -> list[Any]:
        return [each.__dlpack__() for each in vectors]
