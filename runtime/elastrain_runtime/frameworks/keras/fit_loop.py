"""Keras's own loop over epochs, batches and callbacks, made so that it can begin at any step."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from elastrain_runtime.data.makers import Makers
from elastrain_runtime.frameworks.keras import internals, memory_use, randomness
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Batches, Place
from elastrain_runtime.frameworks.keras.inputs.opening import Inputs
from elastrain_runtime.frameworks.keras.steps.steps import Sharing, Steps
from elastrain_runtime.progress import numbers_among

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


@dataclass
class Logs:
    of_step: Any
    of_epoch: dict[str, Any]
    """The last that has ended, with what callbacks have added."""


class FitLoop:
    seems_over = False

    def __init__(self, call: FitCall, inputs: Inputs, steps: Steps) -> None:
        self.call, self.inputs, self.steps = call, inputs, steps
        self.meter = inputs.meter
        self.position = Position(epoch=call.initial_epoch)
        self.logs = Logs({}, {})
        self._model = call.model
        self._validations: int | None = None
        self._steps_in_epoch = call.training.steps or inputs.training.count
        self._has_trained = self._has_validated = False
        self.callbacks = call.callbacks
        if not isinstance(self.callbacks, keras.callbacks.CallbackList):
            self.callbacks = keras.callbacks.CallbackList(
                self.callbacks,
                add_history=True,
                add_progbar=call.verbose != 0,
                verbose=call.verbose,
                epochs=call.epochs,
                steps=self._steps_in_epoch,
                model=self._model,
            )
        internals.make_synchronous(self.callbacks)
        others = [each for each in self.callbacks.callbacks if type(each) not in _NEVER_ASSIGN]
        self._may_edit_each_step = any(
            internals.overrides_any(each, *_TRAINING_BATCH_HOOKS) for each in others
        )
        self._may_edit_in_validation = any(
            internals.overrides_any(each, *_TEST_BATCH_HOOKS) for each in others
        )
        # The input's Python code runs ahead on other threads, with the global generators seeded for it.
        self._in_hook, free = inputs.holding_generators, contextlib.nullcontext
        self._in_batch_hook = self._in_hook if self._may_edit_each_step else free
        self._in_test_batch_hook = self._in_hook if self._may_edit_in_validation else free

    # For reports

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def steps_left(self) -> int | None:
        if self._steps_in_epoch is None:
            return None
        return max((self.call.epochs - self.position.epoch) * self._steps_in_epoch - self.position.batch, 0)

    @property
    def metrics(self) -> dict[str, float]:
        of_step = self.logs.of_step if isinstance(self.logs.of_step, dict) else {}
        return numbers_among(self.logs.of_epoch | of_step)

    @property
    def final_metrics(self) -> dict[str, float]:
        """Of the weights that the model has kept."""
        history = getattr(self._model.history, "history", {})
        for each in self.callbacks.callbacks:
            if isinstance(each, keras.callbacks.EarlyStopping) and each.restore_best_weights:
                epochs = getattr(self._model.history, "epoch", [])
                if each.best_weights is not None and each.best_epoch in epochs:
                    at = epochs.index(each.best_epoch)
                    return numbers_among({k: v[at] for k, v in history.items() if len(v) == len(epochs)})
        return self.metrics | numbers_among(self.logs.of_epoch)

    @property
    def input_sentences(self) -> list[str]:
        return self.inputs.sentences

    @property
    def can_use_data_workers(self) -> bool:
        return self.inputs.can_use_data_workers

    @property
    def peak_memory_bytes(self) -> int:
        has_done_everything = self._has_trained and (self._has_validated or self.inputs.validation is None)
        return memory_use.peak_bytes() if has_done_everything else 0

    # Training

    def begin(self) -> None:
        self._model.stop_training = False
        self._model.make_train_function()
        with self._in_hook():
            self.callbacks.on_train_begin()
        self.position.epoch = internals.first_epoch(self._model, self.call.initial_epoch)

    def begin_within(self, position: Position) -> None:
        """Lets the callbacks set themselves up. The caller then restores their state, and the model's."""
        self.begin()
        internals.forget_first_epoch(self._model)  # a backup that it found is older than the checkpoint
        self.position = position
        with self._in_hook():
            self.callbacks.on_epoch_begin(position.epoch)

    def run(self, after_step: Callable[[], None]) -> None:
        """`after_step` is called wherever a checkpoint can be taken."""
        model, position, epoch_logs = self._model, self.position, None
        while position.epoch < self.call.epochs:
            if position.batch == 0:
                model.reset_metrics()
                with self._in_hook():
                    self.callbacks.on_epoch_begin(position.epoch)
                self.inputs.training.begin_epoch()
            self._run_epoch(after_step)
            self.steps.watch_for_edits()
            self.inputs.training.end_epoch(position.epoch - self.call.initial_epoch)
            epoch_logs = internals.epoch_logs(model, self.logs.of_step) | self._validate()
            with self._in_hook():
                self.callbacks.on_epoch_end(position.epoch, epoch_logs)
            self._note_epoch(epoch_logs)
            position.epoch, position.batch = position.epoch + 1, 0
            if position.index == self.inputs.training.count:
                position.next_round()
            if model.stop_training:
                break
        self.steps.compare_replicas()
        self.steps.end()
        self.inputs.close()
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and self.call.epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self.callbacks.on_train_end(logs=epoch_logs)

    def _run_epoch(self, after_step: Callable[[], None]) -> None:
        position = self.position
        while self._steps_in_epoch is None or position.batch < self._steps_in_epoch:
            place = Place(
                position.epoch - self.call.initial_epoch, position.batch, position.round, position.index
            )
            # Keras has the batch by now too, so a callback that changes the data is too late for this one.
            if (batch := self.inputs.training.batch(place)) is None:
                if self.call.training.steps:
                    warnings.warn("Your input ran out of data; interrupting this epoch.", stacklevel=1)
                position.next_round()
                return
            with self._in_batch_hook():
                self.callbacks.on_train_batch_begin(position.batch)
            with self._in_step():
                self.logs.of_step = self.steps.train(batch, position.step)
            position.next_step()
            self._has_trained = True
            if self._may_edit_each_step:
                self.steps.watch_for_edits(only_with_members=True)
            with self._in_batch_hook():
                self.callbacks.on_train_batch_end(position.batch - 1, self.logs.of_step)
            if self._model.stop_training:
                return
            after_step()

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        return self._in_hook() if self.steps.calls_python else contextlib.nullcontext()

    def _note_epoch(self, logs: dict[str, Any]) -> None:
        """Callbacks get a copy of the logs, and History has what they added to it."""
        added = {
            name: values[-1] for name, values in getattr(self._model.history, "history", {}).items() if values
        }
        self.logs.of_epoch = self.logs.of_epoch | added | internals.pythonify_logs(logs)

    def _validate(self) -> dict[str, Any]:
        model, validation, epoch = self._model, self.inputs.validation, self.position.epoch
        if validation is None or not internals.should_evaluate(model, epoch, self.call.validation_freq):
            return {}
        model.stop_evaluating = False
        number, logs = self._validations_so_far(), {}
        with self._in_hook():
            self.callbacks.on_test_begin()
        model.reset_metrics()
        validation.begin_epoch()
        batches = self._validation_batches(validation, number)
        for index, add in enumerate(
            self.steps.validate(batches, may_read_ahead=not self._may_edit_in_validation)
        ):
            with self._in_test_batch_hook():
                self.callbacks.on_test_batch_begin(index)
            with self._in_step():
                logs = add()
            with self._in_test_batch_hook():
                self.callbacks.on_test_batch_end(index, logs)
            if model.stop_evaluating:
                break
        validation.end_epoch(number)
        self._validations, self._has_validated = number + 1, True
        logs = internals.pythonify_logs(internals.epoch_logs(model, logs))
        with self._in_hook():
            self.callbacks.on_test_end(logs)
        return {f"val_{name}": value for name, value in logs.items()}

    def _validations_so_far(self) -> int:
        if self._validations is None:
            epochs, frequency = range(self.call.initial_epoch, self.position.epoch), self.call.validation_freq
            self._validations = sum(
                internals.should_evaluate(self._model, each, frequency) for each in epochs
            )
        return self._validations

    def _validation_batches(self, validation: Batches, number: int) -> Iterator[Batch]:
        assert self.call.validation is not None
        limit = self.call.validation.steps or validation.count
        for index in range(limit) if limit else itertools.count():
            if (batch := validation.batch(Place(number, index, self.position.epoch, index))) is None:
                return
            yield batch


def loop_of(call: FitCall, sharing: Sharing, makers: Makers, seed: int) -> FitLoop:
    """Raises NotElastic."""
    call.require_elastic()
    epochs, is_seeded = call.epochs - call.initial_epoch, randomness.script_is_seeded()
    inputs = Inputs(call.training, call.validation, seed, epochs, sharing.exact, makers, is_seeded)
    return FitLoop(call, inputs, Steps(call.model, inputs, sharing, seed))
