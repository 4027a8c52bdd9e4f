"""The chief is the user's program. Each of its calls to `fit` is replayed, resumed or begun."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastrain.data.wire import Access
from elastrain.errors import ElastrainError
from elastrain.rpc.connection import Connection
from elastrain.training import fit_seeds
from elastrain.training.checkpoint import Entry, has_other_batches, what_differs
from elastrain.training.fit_call import FitCall, NotElastic
from elastrain.training.fit_loop import FitLoop
from elastrain.training.inputs import Inputs
from elastrain.training.journal import Journal
from elastrain.training.lobby import Lobby
from elastrain.training.preparation import Prepared, prepare
from elastrain.training.progress import Progress
from elastrain.training.reporter import Reporter
from elastrain.training.stop_signal import StopSignal, exit_as_stopped
from elastrain.training.team import Resized, Team
from elastrain.training.variables import weights_sha256
from elastrain.worker_settings import WorkerSettings

_FLUSH_SECONDS = 2.0


class Chief:
    def __init__(self, settings: WorkerSettings, folder: Path) -> None:
        connection = Connection(settings.job_manager, settings.token)
        self._settings = settings
        self._journal = Journal(connection, settings.job_id, folder)
        self._resumed = self._journal.resume()
        group = self._journal.group()
        self._progress = Progress(
            settings.max_data_workers, len(group.data_servers) + group.starting_data_workers
        )
        self._reporter = Reporter(connection, self._progress.describe, self._progress.acknowledge)
        self._calls = 0
        self._unjournalled = ""
        """Why the journal has a gap, which no newcomer and no resumed job could cross."""

    def fit(self, call: FitCall, keras_fit: Callable[..., Any]) -> Any:
        index, self._calls = self._calls, self._calls + 1
        entry = self._resumed[index] if index < len(self._resumed) else None
        try:
            try:
                may_cut = all(
                    each.cut_inputs is not None for each in self._resumed
                )  # or it began in format 1
                inputs = Inputs(call, self._settings.exact, may_cut)
                prepared = prepare(call, self._settings.logical_workers, self._settings.exact, inputs)
            except NotElastic as why:
                if entry:
                    raise _cannot_resume(index, "model or data") from None
                reason = (
                    f"This fit call is plain Keras, on one worker and without checkpoints, because {why}."
                )
            else:
                return self._fit_prepared(index, prepared, entry)
            self._unjournalled = self._unjournalled or f"fit call {index + 1} was plain Keras"
            return self._fit_plain(index, call, reason, keras_fit)
        except BaseException:
            self._unjournalled = self._unjournalled or f"fit call {index + 1} ended in an exception"
            raise

    def _fit_prepared(self, index: int, prepared: Prepared, entry: Entry | None) -> Any:
        def on_plain(why: str) -> None:
            reason = (
                f"This fit call goes on as plain Keras, on one worker and without checkpoints, because {why}."
            )
            _say(reason)
            self._unjournalled = self._unjournalled or f"in fit call {index + 1} {why}"
            self._progress.fall_back(reason)
            self._reporter.nudge()

        model, loop = prepared.call.model, FitLoop(prepared, on_plain)
        seed = entry.seed if entry else fit_seeds.seed_of_fit()
        fit_seeds.seed_step_generator(seed)
        if entry:
            if differing := what_differs(entry, prepared):
                raise _cannot_resume(index, differing)
            if not prepared.inputs.reads.can_repeat(entry.reads):
                raise _cannot_resume(index, "batches")
            prepared.inputs.reads.repeat(entry.reads, seed)
            if has_other_batches(entry, prepared):
                raise _cannot_resume(index, "batches")
            self._journal.restore(entry, prepared, loop)
        if entry and entry.finished:
            self._progress.begin_fit(index, resumable=True)
            self._progress.end_fit(loop, weights_sha256(model))
            if index == len(self._resumed) - 1:
                self._reporter.nudge()
        else:
            if entry:
                _say(f"resuming at step {self._progress.steps_before + loop.position.step}.")
            self._train(index, prepared, loop, seed, is_new=entry is None)
        fit_seeds.reseed_after_fit(seed)
        return model.history

    def _train(self, index: int, prepared: Prepared, loop: FitLoop, seed: int, *, is_new: bool) -> None:
        settings, progress, journal = self._settings, self._progress, self._journal
        resumable, reason = not self._unjournalled, prepared.single_worker_reason
        if not resumable:
            reason = (
                f"This fit call runs on one worker and without checkpoints, because {self._unjournalled}."
            )
        lobby = None
        if reason:
            _say(reason)
        elif prepared.step.parts > 1:
            lobby = Lobby(settings.host, settings.group_secret, index, prepared, self._reporter.nudge)

        def on_regrouped(member_ids: list[int], resized: Resized) -> None:
            progress.note_members(member_ids, resized)
            self._reporter.nudge()

        team = Team(prepared, seed, lobby, on_regrouped)
        if resumable:  # else no data worker could get past the gap in the journal
            prepared.inputs.remotes.access = Access(settings.group_secret, index, settings.tls)

        def save(finished: bool) -> None:
            if not self._unjournalled:
                journal.save(
                    prepared, loop, seed, progress.steps_before + loop.position.step, finished=finished
                )

        def after_step() -> None:
            if stop.received:
                team.disband()
                save(finished=False)
                self._exit_when_saved()
            if time.monotonic() - journal.last_saved > settings.checkpoint_seconds and not journal.is_writing:
                save(finished=False)

        with StopSignal() as stop:
            progress.begin_fit(
                index,
                resumable=resumable,
                reason=reason,
                loop=loop,
                team=team,
                lobby=lobby,
                inputs=prepared.inputs,
            )
            self._reporter.is_training = True
            self._reporter.nudge()
            try:
                if is_new:
                    loop.begin()
                loop.run(team, after_step)
            finally:
                team.disband()
                self._reporter.is_training = False
            save(finished=True)
            progress.end_fit(loop, weights_sha256(prepared.call.model))
            self._reporter.flush(_FLUSH_SECONDS)
            journal.wait(_FLUSH_SECONDS)
        if stop.received:
            self._exit_when_saved()

    def _fit_plain(self, index: int, call: FitCall, reason: str, keras_fit: Callable[..., Any]) -> Any:
        _say(reason)
        self._progress.begin_fit(index, resumable=False, reason=reason)
        self._reporter.nudge()
        history = call.hand_to(keras_fit)
        self._progress.weights_sha256 = weights_sha256(call.model)
        self._reporter.flush(_FLUSH_SECONDS)
        return history

    def _exit_when_saved(self) -> None:
        self._journal.wait()
        self._reporter.flush(_FLUSH_SECONDS)
        exit_as_stopped()


def _cannot_resume(index: int, differing: str) -> ElastrainError:
    return ElastrainError(
        f"The job cannot resume: fit call {index + 1} differs from its checkpoint in its {differing}. "
        "The script must do the same each time that it runs, up to fit."
    )


def _say(sentence: str) -> None:
    print(f"elastrain: {sentence}", file=sys.stderr)
