"""What a back end gives the core: a step in two halves, and the state that it works on."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from elastrain_runtime.core.link import Array, Header, bytes_of


class Result(NamedTuple):
    """Of one part, or of all the parts of a batch."""

    sums: list[Array]
    """Flat, and of the same lengths in every part. They are added."""
    rows: list[Array]
    """They are joined along their first axis, in the order of the parts."""


class Recipe(NamedTuple):
    """All that another process needs for a program, apart from the values of its variables."""

    fields: Header
    arrays: list[Array | bytes]


class Replica(Protocol):
    """Every worker has one. The chief's is made from the script, and the others from its recipe."""

    @property
    def variable_count(self) -> int: ...

    def read(self, index: int) -> Array: ...

    def write(self, index: int, value: Array) -> None: ...

    def compute(self, inputs: Sequence[Array]) -> Result:
        """One part. It changes no state."""

    def commit(self, total: Result, inputs: Sequence[Array]) -> Any:
        """The only change of state in a step."""

    def learn_to_measure(self, recipe: Recipe) -> None: ...

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        """What a validation batch adds to the metrics. It changes no state."""


def checksum_of(arrays: Iterable[Array]) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else bytes_of(array))
    return hasher.hexdigest()


def checksum_of_state(replica: Replica) -> str:
    return checksum_of(map(replica.read, range(replica.variable_count)))
