"""Keras's own loop over epochs, batches and callbacks, made so that it can begin at any step."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from elastrain.data.state import calls_python
from elastrain.training import internals
from elastrain.training.batches import Batch, Place
from elastrain.training.callback_state import CallbackState
from elastrain.training.model_watch import ModelWatch
from elastrain.training.preparation import Prepared, Validation
from elastrain.training.team import Team

_NEVER_ASSIGN = (
    keras.callbacks.ProgbarLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.TerminateOnNaN,
)
_TRAINING_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


@dataclass
class Position:
    """Of the next step."""

    step: int = 0
    """Within this call to `fit`."""
    epoch: int = 0
    batch: int = 0
    """Within the epoch."""
    round: int = 0
    """Passes over the data. They differ from epochs under `steps_per_epoch`."""
    index: int = 0
    """Within the round."""

    def next_step(self) -> None:
        self.step += 1
        self.batch += 1
        self.index += 1

    def next_round(self) -> None:
        self.round += 1
        self.index = 0


class FitLoop:
    def __init__(self, prepared: Prepared, on_plain: Callable[[str], None] = lambda why: None) -> None:
        """`on_plain` is told if the rest of the call has to use Keras's own steps, on this worker alone."""
        self._call, self._model = prepared.call, prepared.call.model
        self._batches, self._validation = prepared.batches, prepared.validation
        self._inputs = prepared.inputs
        self._validations: int | None = None
        self._steps_in_epoch = self._call.training.steps or self._batches.count
        self.position = Position(epoch=self._call.initial_epoch)
        self.logs: Any = {}
        self.validation_logs: dict[str, Any] = {}
        """Of the latest validation, named as in `History`."""
        self._watch: ModelWatch | None = ModelWatch(self._model)
        self._on_plain = on_plain
        self._has_trained = self._has_validated = False
        self.callbacks = self._call.callbacks
        if not isinstance(self.callbacks, keras.callbacks.CallbackList):
            self.callbacks = keras.callbacks.CallbackList(
                self.callbacks,
                add_history=True,
                add_progbar=self._call.verbose != 0,
                verbose=self._call.verbose,
                epochs=self._call.epochs,
                steps=self._steps_in_epoch,
                model=self._model,
            )
        internals.make_synchronous(self.callbacks)
        self.callback_state = CallbackState(self.callbacks.callbacks)
        others = [each for each in self.callbacks.callbacks if type(each) not in _NEVER_ASSIGN]
        self._may_edit_each_step = any(
            internals.overrides_any(each, *_TRAINING_BATCH_HOOKS) for each in others
        )
        self._may_edit_in_validation = any(
            internals.overrides_any(each, *_TEST_BATCH_HOOKS) for each in others
        )
        # The input's Python code runs ahead on other threads, with the global generators seeded for it.
        has_python = any(each.source.python_code for each in self._inputs.opened.values())
        functions = prepared.step.functions + (self._validation.step.functions if self._validation else [])
        holding, free = self._inputs.holding_generators, contextlib.nullcontext
        self._in_hook = holding if has_python else free
        self._in_batch_hook = self._in_hook if self._may_edit_each_step else free
        self._in_test_batch_hook = self._in_hook if self._may_edit_in_validation else free
        self._in_step = holding if has_python and any(map(calls_python, functions)) else free

    @property
    def steps_left(self) -> int | None:
        """At most: a callback can stop early. None while the length of an epoch is unknown."""
        if self._steps_in_epoch is None:
            return None
        return max((self._call.epochs - self.position.epoch) * self._steps_in_epoch - self.position.batch, 0)

    @property
    def latest_logs(self) -> dict[str, Any]:
        return (self.logs if isinstance(self.logs, dict) else {}) | self.validation_logs

    @property
    def has_shown_its_peak(self) -> bool:
        """Whether this process has done each kind of work that the call will do."""
        return self._has_trained and (self._has_validated or self._validation is None)

    def begin(self) -> None:
        self._model.stop_training = False
        self.callbacks.on_train_begin()
        self.position.epoch = internals.first_epoch(self._model, self._call.initial_epoch)

    def begin_within(self, position: Position) -> None:
        """Let the callbacks set themselves up. The caller then restores their state, and the model's."""
        with self.callback_state.continuing_files():
            self.begin()
        internals.forget_first_epoch(self._model)  # a backup that it found is older than the checkpoint
        self.position = position
        self.callbacks.on_epoch_begin(position.epoch)

    def catch_up_with_epochs(self, seed: int) -> None:
        """Leaves each input that is cut as the finished call left it, whichever epochs this process saw."""
        epochs = {"training": self.position.epoch - self._call.initial_epoch}
        for name, opened in self._inputs.opened.items():
            if count := epochs[name] if name in epochs else self._validations_so_far():
                opened.source.end_epoch(seed, count - 1)

    def run(self, team: Team, after_step: Callable[[], None]) -> Any:
        """`after_step` is called wherever a checkpoint can be taken."""
        try:
            return self._run_epochs(team, after_step)
        finally:
            self._inputs.close()

    def _run_epochs(self, team: Team, after_step: Callable[[], None]) -> Any:
        model, position, epoch_logs = self._model, self.position, None
        while position.epoch < self._call.epochs:
            if position.batch == 0:
                model.reset_metrics()
                with self._in_hook():
                    self.callbacks.on_epoch_begin(position.epoch)
                self._batches.begin_epoch(team.seed)
            self._run_epoch(team, after_step)
            self._batches.end_epoch(team.seed, position.epoch - self._call.initial_epoch)
            team.watch_for_edits()
            epoch_logs = internals.epoch_logs(model, self.logs) | self._validate(team)
            with self._in_hook():
                self.callbacks.on_epoch_end(position.epoch, epoch_logs)
            position.epoch, position.batch = position.epoch + 1, 0
            if position.index == self._batches.count:
                position.next_round()
            if model.stop_training:
                break
        self._inputs.close()
        self.catch_up_with_epochs(team.seed)
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and self._call.epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self.callbacks.on_train_end(logs=epoch_logs)
        self._is_plain(team)
        return model.history

    def _run_epoch(self, team: Team, after_step: Callable[[], None]) -> None:
        position = self.position
        while self._steps_in_epoch is None or position.batch < self._steps_in_epoch:
            place = Place(
                position.epoch - self._call.initial_epoch, position.batch, position.round, position.index
            )
            if not team.has_batch(place):
                if self._call.training.steps:
                    warnings.warn("Your input ran out of data; interrupting this epoch.", stacklevel=1)
                position.next_round()
                return
            with self._in_batch_hook():
                self.callbacks.on_train_batch_begin(position.batch)
            if self._is_plain(team):
                self._model.make_train_function()
                self.logs = self._model.train_function(
                    [self._batches.layout.pack(team.batch(place).tensors())]
                )
            else:
                with self._in_step():
                    self.logs = team.step(position.step, place)
            position.next_step()
            self._has_trained = True
            if self._may_edit_each_step:
                team.watch_for_edits()
            with self._in_batch_hook():
                self.callbacks.on_train_batch_end(position.batch - 1, self.logs)
            self._is_plain(team)  # before a checkpoint could be taken
            if self._model.stop_training:
                return
            after_step()

    def _is_plain(self, team: Team) -> bool:
        if self._watch and (why := self._watch.change(is_first_step=self.position.step == 0)):
            self._watch = None
            team.disband()
            self._on_plain(why)
        return self._watch is None

    def _validate(self, team: Team) -> dict[str, Any]:
        model, validation, epoch = self._model, self._validation, self.position.epoch
        if validation is None or not internals.should_evaluate(model, epoch, self._call.validation_freq):
            return {}
        model.stop_evaluating = False
        number = self._validations_so_far()
        with self._in_hook():
            self.callbacks.on_test_begin()
        model.reset_metrics()
        validation.batches.begin_epoch(team.seed)
        batches = self._validation_batches(validation, team.seed, number)
        is_plain = self._is_plain(team)
        spread = validation.step.can_be_spread and not (is_plain or self._may_edit_in_validation)
        work: Iterator[Any] = team.measure(validation.step, batches) if spread else batches
        logs = {}
        for index, item in enumerate(work):
            with self._in_test_batch_hook():
                self.callbacks.on_test_batch_begin(index)
            if is_plain:
                model.make_test_function()
                logs = model.test_function([validation.batches.layout.pack(item.tensors())])
            else:
                with self._in_step():
                    logs = validation.step.add(item) if spread else validation.step.run(item)
            with self._in_test_batch_hook():
                self.callbacks.on_test_batch_end(index, logs)
            if model.stop_evaluating:
                break
        validation.batches.end_epoch(team.seed, number)
        self._validations = number + 1
        self._has_validated = True
        logs = internals.pythonify_logs(internals.epoch_logs(model, logs))
        with self._in_hook():
            self.callbacks.on_test_end(logs)
        self.validation_logs = {f"val_{name}": value for name, value in logs.items()}
        return self.validation_logs

    def _validations_so_far(self) -> int:
        if self._validations is None:
            epochs = range(self._call.initial_epoch, self.position.epoch)
            frequency = self._call.validation_freq
            self._validations = sum(
                internals.should_evaluate(self._model, each, frequency) for each in epochs
            )
        return self._validations

    def _validation_batches(self, validation: Validation, seed: int, number: int) -> Iterator[Batch]:
        assert self._call.validation is not None
        limit = self._call.validation.steps or validation.batches.count
        for index in range(limit) if limit else itertools.count():
            if (
                batch := validation.batches.batch(seed, Place(number, index, self.position.epoch, index))
            ) is None:
                return
            yield batch
