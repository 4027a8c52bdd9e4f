"""What a back end gives the core: a step in two halves, and the state that it works on."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from elastrain_runtime.core.link import Array, Header, bytes_of
from elastrain_runtime.core.tree_sum import Tree
from elastrain_runtime.core.vectors import Spec, Vector, Vectors


class Result(NamedTuple):
    """Of one part."""

    sums: list[Vector]
    """Of the same lengths in every part. They are added."""
    rows: list[Any]
    """As many in every part. They reach the commit as they are, or as `Vectors.to_host` gives them."""
    remarks: int = 0
    """So many of the rows, the last, tell how it was computed. Workers need not agree on those."""


class Total(NamedTuple):
    sums: list[Vector]
    rows: list[list[Any]]
    """Of each part, in order."""


class Work(NamedTuple):
    """One step."""

    tree: Tree
    sums: Sequence[Spec]
    part_inputs: Sequence[Sequence[Any]]
    commit_inputs: Sequence[Array] = ()
    all_commit: bool = True
    """Otherwise the chief alone gets the total, and sends the variables that it changes as `updates`."""
    updates: Mapping[int, tuple[Vector, Spec]] = {}
    """Variables that the other workers overwrite first, by index."""
    kernels: str = ""
    """Names what a part computes. A newcomer must show once for each name that it gets the chief's bits."""


class Recipe(NamedTuple):
    """All that another process needs for a program, apart from the values of its variables."""

    fields: Header
    arrays: list[Array | bytes]


class Replica(Protocol):
    """Every worker has one. The chief's is made from the script, and the others from its recipe."""

    @property
    def vectors(self) -> Vectors: ...

    @property
    def variable_count(self) -> int: ...

    def read(self, index: int) -> Array: ...

    def write(self, index: int, value: Array) -> None: ...

    def update(self, index: int, value: Vector) -> None:
        """Like `write`, from the device. Only a back end that sends `Work.updates` is asked."""

    def compute(self, inputs: Sequence[Any]) -> Result:
        """One part. It changes no state."""

    def commit(self, total: Total, inputs: Sequence[Array]) -> Any:
        """The only change of state in a step."""

    def learn_to_measure(self, recipe: Recipe) -> None: ...

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        """What a validation batch adds to the metrics. It changes no state."""


def checksum_of(arrays: Iterable[Array]) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else bytes_of(array))
    return hasher.hexdigest()


def checksum_of_result(result: Result, vectors: Vectors) -> str:
    return checksum_of(vectors.to_host([*result.sums, *result.rows[: len(result.rows) - result.remarks]]))


def checksum_of_state(replica: Replica) -> str:
    return checksum_of(map(replica.read, range(replica.variable_count)))
