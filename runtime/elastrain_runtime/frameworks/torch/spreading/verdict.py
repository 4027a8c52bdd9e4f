"""What the trials have found of each kind of call, and what that means for the job's size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass
class Verdict:
    """On one kind of call. Checkpoints keep it, since another batch might be judged otherwise."""

    why_whole: str = ""
    parts: int = 0
    """0 until its first trial."""
    sentence: str = ""
    """About the number of parts, as a clause."""
    is_cut: list[bool] = field(default_factory=list)
    axes: list[int] = field(default_factory=list)
    has_statistics: bool = False
    tried: list[str] = field(default_factory=list)
    """Digests of the switches and numbers that the module held and was given."""
    setbacks: float = 0.0
    places: list[int] = field(default_factory=list)
    """In the model's code, which a trial has passed through."""
    most_rows: int = 0
    """Of a whole batch whose course is known."""

    def note_tried(self, places: Iterable[int]) -> None:
        self.places = sorted({*self.places, *places})


def plan_of(used: Mapping[str, Verdict], asked: int) -> tuple[int, str]:
    """How many workers these calls can use, and a sentence if that is fewer than were asked for."""
    best = max(
        (each for each in used.values() if not each.why_whole), key=lambda each: each.parts, default=Verdict()
    )
    workers = max(best.parts, 1)
    if asked == 1 or (workers >= asked and not best.sentence):
        return workers, ""
    if workers >= asked:
        return workers, f"Its parts are too small, because {best.sentence}."
    whole = (
        f"the call of {key.split()[0]} runs whole: {each.why_whole}"
        for key, each in used.items()
        if each.why_whole
    )
    why = best.sentence or next(whole, "its step calls no module with a batch of two rows or more")
    return (
        workers,
        f"It runs on {'one worker' if workers == 1 else f'at most {workers} workers'}, because {why}.",
    )
