"""Captures one call to `fit` for a checkpoint, and brings it back from one."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import keras

from elastrain_runtime.chief import Chief
from elastrain_runtime.core import machine
from elastrain_runtime.core.checkpoints.job_files import JobFiles
from elastrain_runtime.core.checkpoints.manifest import Entry
from elastrain_runtime.core.checkpoints.renames import Renames, naming_files
from elastrain_runtime.core.checkpoints.secrets import Secrets
from elastrain_runtime.core.checkpoints.store import Snapshot
from elastrain_runtime.core.errors import Inexact
from elastrain_runtime.frameworks.keras import graphs, internals, program
from elastrain_runtime.frameworks.keras.fit_loop import FitLoop, Position
from elastrain_runtime.frameworks.keras.resuming import old_checkpoints
from elastrain_runtime.frameworks.keras.resuming.objects import Objects
from elastrain_runtime.frameworks.keras.resuming.saved_variables import SavedVariables
from elastrain_runtime.frameworks.keras.steps.sample import Sample
from elastrain_runtime.frameworks.keras.steps.steps import Kind


class Keeper:
    def __init__(self, loop: FitLoop, seed: int, chief: Chief, files: JobFiles) -> None:
        self._loop, self._seed, self._exact = loop, seed, chief.settings.exact
        self._staging, self._files, self._root = chief.store.staging, files, str(chief.node.root)
        self._model, self._release = loop.call.model, chief.settings.release
        with loop.inputs.holding_generators():
            self._objects = Objects(loop, Secrets(chief.settings.secret_names))
        self._state = self._objects.state
        self._traces: list[dict[str, Any]] = []
        self._left_out = ""
        loop.steps.around_trace = self._noting_trace
        files.begin_fit()

    @property
    def not_kept(self) -> str:
        """Why a resume would not be exact, as a clause."""
        steps = self._loop.steps
        if steps.was_compiled_again:
            return "a callback has compiled the model again"
        if steps.unsaved_op:
            return f"its step uses {steps.unsaved_op}, whose state a checkpoint cannot keep"
        return self._left_out or self._state.not_kept

    def look_for_state_that_cannot_be_kept(self) -> None:
        with self._loop.inputs.holding_generators():
            self._left_out = self._state.capture(with_contents=False)[1]

    @contextlib.contextmanager
    def _noting_trace(self, kind: Kind, sample: Sample) -> Iterator[None]:
        """A graph keeps the Python values that it was traced with, whatever a callback does to them later."""
        if not self._traces:
            self._state.expect_services()
        state, self._left_out = self._state.capture(with_contents=False)
        with self._state.disregarding_changes(before_walking=self._name_variables):
            yield
        steps = self._loop.steps
        self._traces.append(
            {
                "kind": kind,
                "why_whole": steps.why_whole,
                "graph": graphs.fingerprint_of(steps.functions[-1])[:16],
                "content": pickle.dumps((tuple(sample), state)),
            }
        )

    def _name_variables(self) -> None:
        self._objects.name_variables(self._variables().variables)

    def _variables(self) -> SavedVariables:
        return SavedVariables(self._model, self._loop.steps.functions)

    def _setting(self) -> dict[str, str]:
        return program.setting() | {"Keras": keras.__version__} if self._exact else {}

    # Capturing

    def capture(self, is_finished: bool) -> Snapshot:
        loop, staging = self._loop, self._staging
        with loop.inputs.holding_generators():
            state, self._left_out = self._state.capture(is_final=is_finished)
        self._flush_files()
        traces = [each | {"content": staging.add([each["content"]])} for each in self._traces]
        variables, files = self._variables(), self._files.capture()
        entry = Entry(
            outcome="finished" if is_finished else "unfinished",
            release=self._release,
            seed=self._seed,
            position=asdict(loop.position),
            setting=self._setting(),
            layout=variables.layout,
            weights=variables.weights,
            traces=traces,
            python_state=staging.add([state]),
            inputs=loop.inputs.snapshot(),
            files=files,
            root=self._root,
            texts=naming_files(self._state.texts, self._root, (each["path"] for each in files)),
            blobs=[each["content"] for each in traces],
            not_kept=self.not_kept,
        )
        return Snapshot(entry, variables.snapshot())

    def _flush_files(self) -> None:
        self._state.flush_files(is_just_captured=True)
        for callback in self._loop.callbacks.callbacks:
            if isinstance(callback, keras.callbacks.TensorBoard):
                internals.flush_summaries(callback)

    # Restoring

    def restore(self, entry: Entry, renames: Renames, on_inexact: Callable[[str], None]) -> None:
        """`on_inexact` gets a clause, and returns only if the job may go on all the same."""

        def check(why: str | None) -> None:
            if why:
                on_inexact(why)

        loop, inputs = self._loop, self._loop.inputs
        renames.learn(entry.root, entry.texts, self._state.texts)
        if entry.old:
            old_checkpoints.learn_renames(entry, loop, renames, self._root)
        snapshot = inputs.snapshot_from_old(entry.old) if entry.old else entry.inputs
        check(entry.not_kept)
        check(machine.difference_in(entry.setting, self._setting()))
        check(inputs.difference_from(snapshot) if snapshot else None)
        if entry.outcome == "unfinished":
            with _continuing_csv_files(loop):
                self._files.restore(entry.files, renames.of, entry.root)
                loop.begin_within(Position(**entry.position))
            self._state.expect_services()
        self._state.flush_files()
        self._files.restore(entry.files, renames.of, entry.root)  # callbacks may have begun theirs afresh
        check(inputs.restore(snapshot) if snapshot else None)
        loop.position = Position(**entry.position)
        for why in self._trace_again(entry, renames):
            check(why)
        variables, layout = self._variables(), entry.layout
        if not entry.traces:
            layout = old_checkpoints.with_roles(layout, variables.layout)
        with inputs.holding_generators():
            if entry.old:
                check(old_checkpoints.restore(entry, loop, self._staging.read, self._root))
            elif entry.python_state:
                check(self._restore_state(self._staging.read(entry.python_state), renames))
        check(variables.restore(self._staging.path_of(entry.variables), layout))
        check(inputs.confirm(snapshot) if snapshot else None)

    def _trace_again(self, entry: Entry, renames: Renames) -> Iterator[str]:
        steps = self._loop.steps
        if not entry.traces and entry.position["step"]:
            yield old_checkpoints.trace(entry, self._loop)
        for earlier in entry.traces:
            sample, state = pickle.loads(self._staging.read(earlier["content"]))
            with self._loop.inputs.holding_generators():
                yield self._restore_state(state, renames)
            steps.trace(earlier["kind"], Sample(*sample), earlier["why_whole"])
            # The graph holds our own operations too, which another release may change.
            if self._exact and entry.release == self._release:
                yield "the script builds another step than it did" * (
                    self._traces[-1]["graph"] != earlier["graph"]
                )

    def _restore_state(self, captured: bytes, renames: Renames) -> str:
        try:
            self._state.restore(captured, renames.of)
        except Inexact as why:
            return str(why)
        return ""


@contextlib.contextmanager
def _continuing_csv_files(loop: FitLoop) -> Iterator[None]:
    """Inside, a CSVLogger goes on with its restored file where it would start a new one."""
    loggers = {
        each: each.append for each in loop.callbacks.callbacks if isinstance(each, keras.callbacks.CSVLogger)
    }
    for logger in loggers:
        logger.append = True
    yield
    for logger, append in loggers.items():
        logger.append = append
