"""Which batch the training loop will ask for next."""

from dataclasses import dataclass

from elastrain.training.batches import Place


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
        return (
            Place(epoch, batch, round_number, index) if epoch < self.epochs or epoch == place.epoch else None
        )
