"""What every input that has been cut offers: any rows of any batch, from a seed and a place."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from elastrain.training.batches import Layout, Leaves, Place, Share


class Uncuttable(Exception):
    """This input has to be read in order, by the chief. The message says why, as a clause."""


class Order(NamedTuple):
    seed: int
    place: Place
    share: Share


@dataclass(frozen=True)
class Piece:
    arrays: Leaves
    """The rows that were ordered."""
    batch_rows: int
    """How many the whole batch has. 0 if the input is past the end of its round."""


PAST_THE_END = Piece([], 0)


class Source(Protocol):
    count: int | None
    """Batches in a round, if that is known."""
    cut: str
    """Where it is cut, as a clause."""
    lanes: int
    """How many threads should call `make` at once."""
    has_tail: bool
    """Whether it has work that another process could take off a trainer."""
    makes_rows: bool
    """Whether some rows of a batch can be made without the others. If not, only whole batches are ordered."""
    has_epoch_hooks: bool
    """If so, it cannot make a batch of another epoch than the present one."""
    python_code: list[Any]
    """The script's objects and functions that it calls."""

    @property
    def layout(self) -> Layout: ...

    def make(self, order: Order) -> Piece:
        """Raises what the user's code raises, with a note of the position."""

    def keep_up(self, place: Place) -> None:
        """Others have made the batches before `place`. Stay ready to take over from them."""

    def end_epoch(self, seed: int, epoch: int) -> None:
        """Also runs the hooks of any earlier epoch that this process has missed."""

    def digest(self) -> str:
        """Of whatever data can be compared without preparing it."""


def position_of(place: Place) -> str:
    return f"batch {place.index} of pass {place.round} over the input (both count from 0)"
