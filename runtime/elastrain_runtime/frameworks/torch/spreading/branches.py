"""Holds every call that is cut to the branches that a trial has been through.

A trial sees only the code that its own rows and draws lead to. So each part notes its course. If that is a
new one, it gets a trial before the script sees any result.
"""

from collections.abc import Callable, Sequence

from elastrain_runtime.frameworks.torch.copies import NotSpread
from elastrain_runtime.frameworks.torch.courses import Course
from elastrain_runtime.frameworks.torch.mirror import Version
from elastrain_runtime.frameworks.torch.modes import Modes
from elastrain_runtime.frameworks.torch.replica import Request, run_forward
from elastrain_runtime.frameworks.torch.spreading.arguments import Arguments
from elastrain_runtime.frameworks.torch.spreading.trial import Trial
from elastrain_runtime.frameworks.torch.spreading.verdict import Verdict

_PAST_ANY_TRIAL = "it takes a branch that no trial can, by a draw or by the size of its batch"


class Branches:
    """Every method raises NotSpread, and so does `try_out`."""

    def __init__(
        self, verdict: Verdict, version: Version, device: str, try_out: Callable[[Trial], None]
    ) -> None:
        self._verdict, self._version, self._device, self._try_out = verdict, version, device, try_out

    def check_whole(self, batch: Arguments, modes: Modes) -> None:
        """Only a whole batch takes a branch that its size decides."""
        if (rows := self._rows_of(batch)) > self._verdict.most_rows:
            trial = self._trial_on(batch, 0, modes)
            if not self._is_tried(course := trial.course_of_the_batch()) and not self._passes(trial, course):
                raise NotSpread(_PAST_ANY_TRIAL)
            self._verdict.most_rows = rows

    def check_parts(self, batch: Arguments, requests: Sequence[Request], courses: Sequence[Course]) -> None:
        if _decide_alike(courses) and all(map(self._is_tried, courses)):
            return
        courses = list(map(self._course_on_the_chief, requests))
        if not _decide_alike(courses):
            raise NotSpread("it takes a branch for the whole batch by what some rows hold, or by a draw")
        for request, course in zip(requests, courses, strict=True):
            if self._is_tried(course):
                continue
            part = Arguments(*request.arguments)
            is_one_row = self._rows_of(part) == 1  # which alone would show no coupling
            trial = self._trial_on(batch if is_one_row else part, request.key, request.modes)
            if not self._passes(trial, course):
                is_a_short_batch = is_one_row and self._rows_of(batch) < self._verdict.most_rows
                raise NotSpread("" if is_a_short_batch else _PAST_ANY_TRIAL)

    def _rows_of(self, arguments: Arguments) -> int:
        return arguments.rows_by(self._verdict.is_cut)

    def _course_on_the_chief(self, request: Request) -> Course:
        """Code that fills a cache runs once in each worker, and the verdict must not depend on workers."""
        run_forward(self._version.copy.module, request, self._device)
        return run_forward(self._version.copy.module, request, self._device).course

    def _trial_on(self, rows: Arguments, key: int, modes: Modes) -> Trial:
        blueprint, is_cut = self._version.blueprint, self._verdict.is_cut
        return Trial(blueprint, rows, is_cut, self._device, with_all_rows=True, key=key, under=modes)

    def _passes(self, trial: Trial, course: Course) -> bool:
        """Whether the trial takes that course too."""
        self._try_out(trial)
        self._verdict.note_tried(trial.places)
        return self._is_tried(course)

    def _is_tried(self, course: Course) -> bool:
        return course.places.issubset(self._verdict.places)


def _decide_alike(courses: Sequence[Course]) -> bool:
    return len({each.decisions for each in courses}) == 1
