"""The chief's training calls, such as `fit`. Each is begun, resumed, or passed over as finished."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from elastrain_runtime.chief import FLUSH_SECONDS, Chief
from elastrain_runtime.core.checkpoints.job_files import JobFiles
from elastrain_runtime.core.checkpoints.manifest import Entry, NewerFormat
from elastrain_runtime.core.checkpoints.renames import Renames
from elastrain_runtime.core.errors import say

_IS_REPLAYING = "ELASTRAIN_IS_REPLAYING"
"""It silences `elastrain.report` between calls that a resume passes over, or each row would come twice."""


def claim_the_job() -> Path | None:
    """A job has one line of checkpoints, which belongs to the first of its processes that trains."""
    if "ELASTRAIN_WORKER_DIR" not in os.environ:
        return None
    folder = Path(os.environ["ELASTRAIN_WORKER_DIR"])
    try:
        (folder / "fit.claimed").touch(exist_ok=False)
    except FileExistsError:
        say("another process of this job began to train first, so this one is not elastic.")
        return None
    return folder


@dataclass
class Call:
    index: int
    entry: Entry | None
    """What the checkpoint says of it."""
    is_latest: bool
    """Any other must not replace the checkpoint, which holds later calls."""
    ended: Entry = field(default_factory=lambda: Entry("repeated"))

    @property
    def saved(self) -> Entry | None:
        return self.entry if self.entry and self.entry.outcome != "repeated" else None


class Calls:
    def __init__(self, root: Path, loader: str) -> None:
        self.chief = chief = Chief(root, loader)
        self.files, self.renames = JobFiles(root, chief.store.staging), Renames(str(root))
        self._resumed: list[Entry] = []
        try:
            self._resumed, damage = chief.store.choose(chief.group["checkpoints"])
        except NewerFormat as newer:
            damage = str(newer)
        if damage:
            self.go_on_inexactly(damage)

    @contextlib.contextmanager
    def next_call(self) -> Iterator[Call]:
        chief, index = self.chief, len(self.chief.store.earlier)
        entry = self._resumed[index] if index < len(self._resumed) else None
        call = Call(index, entry, is_latest=index >= len(self._resumed) - 1)
        chief.note(fit_index=index, resumable=True, can_grow=None, single_worker_reason="", returned_at=None)
        if call.is_latest:
            os.environ.pop(_IS_REPLAYING, None)
        else:
            os.environ[_IS_REPLAYING] = "1"
        try:
            yield call
        except Exception:
            call.ended.has_raised = True
            raise
        finally:
            chief.store.earlier.append(call.ended)
            chief.note(
                training=None, steps_before=chief.progress.step, can_grow=False, returned_at=time.monotonic()
            )
            if call.is_latest:
                chief.reporter.flush(FLUSH_SECONDS)

    @property
    def files_in_the_checkpoint(self) -> set[str]:
        """The paths of those that the job had written before it stopped."""
        return {file["path"] for entry in self._resumed for file in entry.files}

    def note_plan(self, workers: int, sentence: str) -> None:
        if sentence:
            say(sentence)
        self.chief.note(can_grow=workers > 1, single_worker_reason=sentence, worker_limit=workers)

    def note_what_is_not_kept(self, in_this_call: str) -> None:
        earlier = (
            each.not_kept for each in self.chief.store.earlier if each.not_kept and not each.is_accepted
        )
        why = in_this_call or next(earlier, "")
        reason = f"It cannot resume exactly, because {why}." if why else ""
        if reason != self.chief.progress.inexact_resume_reason:
            if reason:
                say(reason)
            self.chief.note(inexact_resume_reason=reason)

    def require_the_same_end(self, call: Call) -> None:
        """Of a call that has returned."""
        if call.entry and call.entry.has_raised:
            self.go_on_inexactly(f"fit call {call.index + 1} raised before the job stopped, and does not now")

    def go_on_inexactly(self, why: str, entry: Entry | None = None) -> None:
        """Returns only if the job's owner has allowed it."""

        def bring_back_files() -> None:
            """The script may have deleted them as it began."""
            for each in self._resumed:
                self.files.restore(each.files, self.renames.of, each.root)

        if not (entry and entry.is_accepted and not self.chief.group["may_resume_inexact"]):
            step = sum(each.position.get("step", 0) for each in self._resumed)
            self.chief.go_on_inexactly(why, step, bring_back_files)
        if entry:
            entry.is_accepted = True
