"""Keras's own loop over epochs, batches and callbacks, made so that it can begin at any step."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from elastrain.training import internals
from elastrain.training.callback_state import CallbackState
from elastrain.training.preparation import Prepared
from elastrain.training.team import Team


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


class FitLoop:
    def __init__(self, prepared: Prepared) -> None:
        self._call, self._model = prepared.call, prepared.call.model
        self._batches_in_round = prepared.batches.count
        self._steps_in_epoch = self._call.steps_per_epoch or self._batches_in_round
        self.position = Position(epoch=self._call.initial_epoch)
        self.logs: Any = {}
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
        harmless = (
            keras.callbacks.ProgbarLogger,
            keras.callbacks.ModelCheckpoint,
            keras.callbacks.TerminateOnNaN,
        )
        self._may_edit_each_step = any(
            internals.has_batch_hooks(each) for each in self.callbacks.callbacks if type(each) not in harmless
        )

    @property
    def steps_left(self) -> int:
        """At most: a callback can stop early."""
        steps = min(self._steps_in_epoch, self._batches_in_round)
        return max((self._call.epochs - self.position.epoch) * steps - self.position.batch, 0)

    def begin(self) -> None:
        self._model.stop_training = False
        self.callbacks.on_train_begin()
        self.position.epoch = internals.first_epoch(self._model, self._call.initial_epoch)

    def begin_within(self, position: Position) -> None:
        """Let the callbacks set themselves up. The caller then restores their state, and the model's."""
        with self.callback_state.continuing_files():
            self.begin()
        self.position = position
        self.callbacks.on_epoch_begin(position.epoch)

    def run(self, team: Team, after_step: Callable[[], None]) -> Any:
        """`after_step` is called wherever a checkpoint can be taken."""
        model, position, epoch_logs = self._model, self.position, None
        while position.epoch < self._call.epochs:
            if position.batch == 0:
                model.reset_metrics()
                self.callbacks.on_epoch_begin(position.epoch)
            self._run_epoch(team, after_step)
            team.watch_for_edits()
            epoch_logs = internals.epoch_logs(model, self.logs) | self._validate()
            self.callbacks.on_epoch_end(position.epoch, epoch_logs)
            position.epoch, position.batch = position.epoch + 1, 0
            if position.index == self._batches_in_round:
                position.round, position.index = position.round + 1, 0
            if model.stop_training:
                break
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and self._call.epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self.callbacks.on_train_end(logs=epoch_logs)
        return model.history

    def _run_epoch(self, team: Team, after_step: Callable[[], None]) -> None:
        position = self.position
        while position.batch < self._steps_in_epoch:
            if position.index == self._batches_in_round:
                warnings.warn("Your input ran out of data; interrupting this epoch.", stacklevel=1)
                return
            self.callbacks.on_train_batch_begin(position.batch)
            self.logs = team.step(position.step, position.round, position.index)
            position.step, position.batch, position.index = (
                position.step + 1,
                position.batch + 1,
                position.index + 1,
            )
            if self._may_edit_each_step:
                team.watch_for_edits()
            self.callbacks.on_train_batch_end(position.batch - 1, self.logs)
            if self._model.stop_training:
                return
            after_step()

    def _validate(self) -> dict[str, Any]:
        call = self._call
        if call.validation_data is None or not internals.should_evaluate(
            self._model, self.position.epoch, call.validation_freq
        ):
            return {}
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(call.validation_data)
        logs = self._model.evaluate(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=call.validation_batch_size or call.batch_size,
            steps=call.validation_steps,
            callbacks=self.callbacks,
            return_dict=True,
        )
        return {f"val_{name}": value for name, value in logs.items()}
