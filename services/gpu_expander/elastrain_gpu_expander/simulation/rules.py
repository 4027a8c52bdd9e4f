"""What a change costs in a simulation, when the scheduler runs, and what it is told."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rules:
    live: bool
    """Events wake the scheduler, and a job trains on while new workers start. Else all start again."""
    round_seconds: float = 60.0
    start_seconds: float = 30.0
    pause_seconds: float = 1.0
    measure_seconds: float = 10.0
    """How long a job must train in one shape before its speed there is known."""
    speeds_given: bool = True
    lengths_known: bool = True
    """Once a job has started."""

    def knowing(self, *, speeds: bool, lengths: bool) -> "Rules":
        return replace(self, speeds_given=speeds, lengths_known=lengths)


PUBLISHED = Rules(live=False)
LIVE = Rules(live=True)
