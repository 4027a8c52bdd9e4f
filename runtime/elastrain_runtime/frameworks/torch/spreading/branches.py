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


class Branches:
    """Every method raises NotSpread, and so does `try_out`."""

    def __init__(
        self, verdict: Verdict, version: Version, device: str, try_out: Callable[[Trial], None]
    ) -> None:
        self._verdict, self._version, self._device, self._try_out = verdict, version, device, try_out

    def check_whole(self, batch: Arguments, modes: Modes) -> None:
        """Only a whole batch takes a branch that its size decides."""
        if (rows := batch.rows_by(self._verdict.is_cut)) > self._verdict.most_rows:
            trial = self._trial_on(batch, 0, modes)
            if not self._is_tried(course := trial.course_of_the_batch()):
                self._require_tried(course, trial)
            self._verdict.most_rows = rows

    def check_parts(self, requests: Sequence[Request], courses: Sequence[Course]) -> None:
        """Of one batch."""
        if _decide_alike(courses) and all(map(self._is_tried, courses)):
            return
        courses = list(map(self._course_on_the_chief, requests))
        if not _decide_alike(courses):
            raise NotSpread("it takes a branch for the whole batch by what some rows hold, or by a draw")
        for request, course in zip(requests, courses, strict=True):
            if not self._is_tried(course):
                part = Arguments(*request.arguments)
                self._require_tried(course, self._trial_on(part, request.key, request.modes))

    def _course_on_the_chief(self, request: Request) -> Course:
        """Code that fills a cache runs once in each worker, and the verdict must not depend on workers."""
        run_forward(self._version.copy.module, request, self._device)
        return run_forward(self._version.copy.module, request, self._device).course

    def _trial_on(self, rows: Arguments, key: int, modes: Modes) -> Trial:
        blueprint, is_cut = self._version.blueprint, self._verdict.is_cut
        return Trial(blueprint, rows, is_cut, self._device, with_all_rows=True, key=key, under=modes)

    def _require_tried(self, course: Course, trial: Trial) -> None:
        self._try_out(trial)
        self._verdict.note_tried(trial.places)
        if not self._is_tried(course):
            raise NotSpread("it takes a branch that no trial can, by a draw or by the size of its batch")

    def _is_tried(self, course: Course) -> bool:
        return course.places.issubset(self._verdict.places)


def _decide_alike(courses: Sequence[Course]) -> bool:
    return len({each.decisions for each in courses}) == 1
