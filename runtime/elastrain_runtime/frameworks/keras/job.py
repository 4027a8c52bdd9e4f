"""The chief's calls to Keras's `fit`."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastrain_runtime.calls import Calls
from elastrain_runtime.chief import FLUSH_SECONDS
from elastrain_runtime.core.checkpoints.manifest import Entry
from elastrain_runtime.core.checkpoints.store import Snapshot
from elastrain_runtime.core.errors import Drift, NotElastic, say
from elastrain_runtime.core.stop_signal import StopSignal, exit_as_stopped
from elastrain_runtime.frameworks.keras import memory_use, program, randomness, tf_internals
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.fit_loop import FitLoop, loop_of
from elastrain_runtime.frameworks.keras.resuming.keeper import Keeper
from elastrain_runtime.frameworks.keras.steps.steps import Sharing
from elastrain_runtime.frameworks.keras.tensors import has_a_gpu
from elastrain_runtime.frameworks.keras.variables import weights_sha256

_LOOK_SECONDS = 5.0


class Job:
    def __init__(self, root: Path) -> None:
        self._calls = Calls(root, program.LOADER)
        self.chief = chief = self._calls.chief
        settings = chief.settings
        self._sharing = Sharing(
            chief.coordinator, settings.logical_workers, settings.logical_workers_defaulted, settings.exact
        )

    def fit(self, fit_call: FitCall, keras_fit: Callable[..., Any]) -> Any:
        with self._calls.next_call() as call:
            seed = randomness.begin_fit(call.saved.seed if call.saved else None)
            try:
                try:
                    loop = loop_of(fit_call, self._sharing, self.chief.makers, seed)
                except NotElastic as why:
                    if call.saved:
                        self._calls.go_on_inexactly(
                            f"fit call {call.index + 1} is now plain Keras, since {why}"
                        )
                    plain = why
                else:
                    with contextlib.closing(loop.inputs):
                        call.ended = self._fit_elastic(loop, seed, call.saved, call.is_latest) or call.ended
                    self._calls.require_the_same_end(call)
                    randomness.reseed_after_fit(seed)
                    return fit_call.model.history
                return self._fit_plain(fit_call, plain, keras_fit)
            except Drift as drift:
                say(f"the job stops, because {drift}. No checkpoint holds those weights.")
                exit_as_stopped(1)
            finally:
                self.chief.coordinator.end()

    def _fit_plain(self, call: FitCall, why: NotElastic, keras_fit: Callable[..., Any]) -> Any:
        reason = f"This fit call is plain Keras, on one worker and without checkpoints, because {why}."
        say(reason)
        self.chief.note(resumable=False, can_grow=False, single_worker_reason=reason, worker_limit=1)
        if has_a_gpu() and self.chief.settings.exact:
            # Keras has chosen XLA by now, and there is no graph to search for kernels that would refuse.
            tf_internals.allow_any_kernel()
            self.chief.mark_inexact("plain Keras chooses its own kernels on a GPU")
        history = call.hand_to(keras_fit)
        self.chief.note(weights_sha256=weights_sha256(call.model))
        return history

    def _fit_elastic(self, loop: FitLoop, seed: int, saved: Entry | None, is_latest: bool) -> Entry | None:
        chief, store = self.chief, self.chief.store
        keeper = Keeper(loop, seed, chief, self._calls.files)
        loop.steps.on_inexact = chief.mark_inexact
        if saved:
            keeper.restore(
                saved, self._calls.renames, functools.partial(self._calls.go_on_inexactly, entry=saved)
            )
            store.staging.fetch(saved.digests())
        if saved and saved.outcome == "finished":
            self._note_result(loop, steps_before=chief.progress.steps_before + loop.step)
            return saved
        chief.note(training=loop)
        if saved:
            say(f"resuming at step {chief.progress.step}.")
        loop.steps.on_plan = self._calls.note_plan
        looked_at, steps_before = 0.0, chief.progress.steps_before

        def capture(is_finished: bool = False) -> Snapshot:
            loop.steps.compare_replicas()
            snapshot = keeper.capture(is_finished)
            self._calls.note_what_is_not_kept(keeper.not_kept)
            return snapshot

        def after_step() -> None:
            nonlocal looked_at
            chief.coordinator.step_number = steps_before + loop.step
            if loop.position.batch == 1 and time.monotonic() > looked_at + _LOOK_SECONDS:
                began = time.monotonic()
                keeper.look_for_state_that_cannot_be_kept()
                self._calls.note_what_is_not_kept(keeper.not_kept)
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
