"""One run of a search: when it stops, and the best that it has seen."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Candidate:
    genes: NDArray[np.int64]
    cost: float


@dataclass(frozen=True)
class Milestone:
    iteration: int
    seconds: float
    cost: float


class Race:
    """It ends after `seconds`, after `iterations`, or at a cost that is `good_enough`.

    With `iterations`, the clock can cut the search short but does not steer it, so a seed repeats it.
    """

    def __init__(
        self,
        seconds: float,
        iterations: int | None = None,
        good_enough: float = -math.inf,
        clock: Callable[[], float] = time.monotonic,
        on_iteration: Callable[[], None] = lambda: None,
    ) -> None:
        self._seconds = seconds
        self._iterations = iterations
        self._good_enough = good_enough
        self._clock = clock
        self._on_iteration = on_iteration
        self._started = clock()
        self.iteration = 0
        self.best = Candidate(np.empty(0, np.int64), math.inf)
        self.milestones: list[Milestone] = []

    def enter(self, candidate: Candidate) -> Candidate:
        if candidate.cost < self.best.cost:
            self.best = candidate
            self.milestones.append(Milestone(self.iteration, self._clock() - self._started, candidate.cost))
        return candidate

    def next_iteration(self) -> bool:
        """Starts one, unless the race is over."""
        self._on_iteration()
        if self.must_stop() or self.iteration == self._iterations:
            return False
        self.iteration += 1
        return True

    def must_stop(self) -> bool:
        """Whether to leave even the present iteration. Never before there is a result."""
        out_of_time = self._clock() - self._started >= self._seconds
        return self.best.cost <= self._good_enough or (out_of_time and bool(self.milestones))

    def progress(self) -> float:
        """From 0 to 1."""
        if self._iterations:
            return self.iteration / self._iterations
        return min(1.0, (self._clock() - self._started) / max(self._seconds, 1e-9))
