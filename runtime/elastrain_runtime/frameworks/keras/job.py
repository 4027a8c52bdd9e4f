"""The chief's calls to `fit`. Each is begun, resumed, or passed over because a checkpoint has its result."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastrain_runtime.chief import FLUSH_SECONDS, Chief
from elastrain_runtime.core.checkpoints.job_files import JobFiles
from elastrain_runtime.core.checkpoints.manifest import Entry, NewerFormat
from elastrain_runtime.core.checkpoints.renames import Renames
from elastrain_runtime.core.checkpoints.store import Snapshot
from elastrain_runtime.core.errors import Drift, NotElastic, say
from elastrain_runtime.core.stop_signal import StopSignal, exit_as_stopped
from elastrain_runtime.frameworks.keras import memory_use, program, randomness
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.fit_loop import FitLoop, loop_of
from elastrain_runtime.frameworks.keras.resuming.keeper import Keeper
from elastrain_runtime.frameworks.keras.steps.steps import Sharing
from elastrain_runtime.frameworks.keras.variables import weights_sha256

_LOOK_SECONDS = 5.0


class Job:
    def __init__(self, root: Path) -> None:
        self.chief = chief = Chief(root, program.LOADER)
        settings = chief.settings
        self._sharing = Sharing(
            chief.coordinator, settings.logical_workers, settings.logical_workers_defaulted, settings.exact
        )
        self._files, self._renames = JobFiles(root, chief.store.staging), Renames(str(root))
        self._resumed: list[Entry] = []
        try:
            self._resumed, damage = chief.store.choose(chief.group["checkpoints"])
        except NewerFormat as newer:
            damage = str(newer)
        if damage:
            self._go_on_inexactly(damage)

    def fit(self, call: FitCall, keras_fit: Callable[..., Any]) -> Any:
        chief, index = self.chief, len(self.chief.store.earlier)
        entry = self._resumed[index] if index < len(self._resumed) else None
        saved = entry if entry and entry.outcome != "repeated" else None
        ended, seed = Entry("repeated"), randomness.begin_fit(saved.seed if saved else None)
        chief.note(fit_index=index, resumable=True, can_grow=None, single_worker_reason="", returned_at=None)
        try:
            try:
                loop = loop_of(call, self._sharing, chief.makers, seed)
            except NotElastic as why:
                if saved:
                    self._go_on_inexactly(f"fit call {index + 1} is now plain Keras, since {why}")
                plain = why
            else:
                with contextlib.closing(loop.inputs):
                    ended = self._fit_elastic(loop, seed, saved, index >= len(self._resumed) - 1) or ended
                if entry and entry.has_raised:
                    self._go_on_inexactly(
                        f"fit call {index + 1} raised before the job stopped, and does not now"
                    )
                randomness.reseed_after_fit(seed)
                return call.model.history
            return self._fit_plain(call, plain, keras_fit)
        except Drift as drift:
            say(f"the job stops, because {drift}. No checkpoint holds those weights.")
            exit_as_stopped(1)
        except Exception:
            ended.has_raised = True
            raise
        finally:
            chief.coordinator.end()
            chief.store.earlier.append(ended)
            chief.note(
                training=None, steps_before=chief.progress.step, can_grow=False, returned_at=time.monotonic()
            )
            if index >= len(self._resumed) - 1:
                chief.reporter.flush(FLUSH_SECONDS)

    def _fit_plain(self, call: FitCall, why: NotElastic, keras_fit: Callable[..., Any]) -> Any:
        reason = f"This fit call is plain Keras, on one worker and without checkpoints, because {why}."
        say(reason)
        self.chief.note(resumable=False, can_grow=False, single_worker_reason=reason, worker_limit=1)
        history = call.hand_to(keras_fit)
        self.chief.note(weights_sha256=weights_sha256(call.model))
        return history

    def _fit_elastic(self, loop: FitLoop, seed: int, saved: Entry | None, is_latest: bool) -> Entry | None:
        """A call that is not the latest must not replace the checkpoint, which holds later ones."""
        chief, store = self.chief, self.chief.store
        keeper = Keeper(loop, seed, chief, self._files)
        if saved:
            keeper.restore(saved, self._renames, functools.partial(self._go_on_inexactly, entry=saved))
            store.staging.fetch(saved.digests())
        if saved and saved.outcome == "finished":
            self._note_result(loop, steps_before=chief.progress.steps_before + loop.step)
            return saved
        chief.note(training=loop)
        if saved:
            say(f"resuming at step {chief.progress.step}.")
        loop.steps.on_plan = self._note_plan
        looked_at, steps_before = 0.0, chief.progress.steps_before

        def capture(is_finished: bool = False) -> Snapshot:
            loop.steps.compare_replicas()
            snapshot = keeper.capture(is_finished)
            self._note_what_is_not_kept(keeper)
            return snapshot

        def after_step() -> None:
            nonlocal looked_at
            chief.coordinator.step_number = steps_before + loop.step
            if loop.position.batch == 1 and time.monotonic() > looked_at + _LOOK_SECONDS:
                began = time.monotonic()
                keeper.look_for_state_that_cannot_be_kept()
                self._note_what_is_not_kept(keeper)
                looked_at = time.monotonic() + 100 * (time.monotonic() - began)
            chief.between_steps(stop, capture if is_latest else None)

        with StopSignal() as stop:
            chief.coordinator.step_number = chief.progress.step
            if not saved:
                loop.begin()
            loop.run(after_step)
            ended = store.save(functools.partial(capture, True), chief.progress.step) if is_latest else None
            self._note_result(loop)
            store.wait(None if chief.group["pause_requested"] else FLUSH_SECONDS)
            if stop.received:
                chief.obey(stop)
        return ended

    def _note_result(self, loop: FitLoop, **more: Any) -> None:
        result = {"metrics": loop.final_metrics, "weights_sha256": weights_sha256(loop.call.model)}
        self.chief.note(**result, **more, peak_memory_bytes=0 if more else memory_use.peak_bytes())

    def _note_plan(self, workers: int, sentence: str) -> None:
        if sentence:
            say(sentence)
        self.chief.note(can_grow=workers > 1, single_worker_reason=sentence, worker_limit=workers)

    def _note_what_is_not_kept(self, keeper: Keeper) -> None:
        earlier = (
            each.not_kept for each in self.chief.store.earlier if each.not_kept and not each.is_accepted
        )
        why = keeper.not_kept or next(earlier, "")
        reason = f"It cannot resume exactly, because {why}." if why else ""
        if reason != self.chief.progress.inexact_resume_reason:
            if reason:
                say(reason)
            self.chief.note(inexact_resume_reason=reason)

    def _go_on_inexactly(self, why: str, entry: Entry | None = None) -> None:
        def bring_back_files() -> None:
            """The script may have deleted them as it began."""
            for each in self._resumed:
                self._files.restore(each.files, self._renames.of, each.root)

        if not (entry and entry.is_accepted and not self.chief.group["may_resume_inexact"]):
            step = sum(each.position.get("step", 0) for each in self._resumed)
            self.chief.go_on_inexactly(why, step, bring_back_files)
        if entry:
            entry.is_accepted = True
