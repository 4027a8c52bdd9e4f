"""Where a batch stands in training, and which one will be asked for next."""

from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """Of a batch. A round is one pass over the data, which under `steps_per_epoch` is not an epoch."""

    epoch: int
    """How many this input has been through in this call."""
    batch: int
    """Within the epoch."""
    round: int
    index: int  # type: ignore[assignment]
    """Within the round."""

    def __str__(self) -> str:
        return f"batch {self.index} of pass {self.round} over the input (both count from 0)"


@dataclass(frozen=True)
class Course:
    steps: int | None
    """In an epoch, if the script has set that."""
    count: int | None
    """Batches in a round, if that is known."""
    epochs: int
    """From here on nothing is made before it is asked for, until that epoch has begun."""

    def after(self, place: Place, is_past_the_end: bool) -> Place | None:
        epoch, batch, round_number, index = place.epoch, place.batch + 1, place.round, place.index + 1
        if is_past_the_end or index == self.count:
            epoch, batch, round_number, index = epoch + 1, 0, round_number + 1, 0
        elif batch == self.steps:
            epoch, batch = epoch + 1, 0
        is_in_sight = epoch < self.epochs or epoch == place.epoch
        return Place(epoch, batch, round_number, index) if is_in_sight else None
