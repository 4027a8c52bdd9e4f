"""The arguments of one call to `fit`."""

from dataclasses import dataclass
from typing import Any, Self

import keras

from elastrain.training import internals


class NotElastic(Exception):
    """This call has to be plain Keras. The message says why, as a clause."""


@dataclass
class FitCall:
    model: Any
    x: Any
    y: Any
    batch_size: int | None
    epochs: int
    verbose: Any
    callbacks: Any
    validation_split: float
    validation_data: Any
    shuffle: Any
    class_weight: Any
    sample_weight: Any
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: Any

    @classmethod
    def of(cls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Raises what Keras would for a wrong call."""
        bound = internals.FIT_SIGNATURE.bind(model, *args, **kwargs)
        bound.apply_defaults()
        call = cls(*bound.arguments.values())
        internals.require_compiled(model)
        if call.validation_split and call.validation_data is None:
            (call.x, call.y, call.sample_weight), call.validation_data = internals.train_validation_split(
                (call.x, call.y, call.sample_weight), validation_split=call.validation_split
            )
        return call

    def require_elastic(self) -> None:
        if self.model.run_eagerly:
            raise NotElastic("the model is compiled with run_eagerly")
        if self.model.steps_per_execution != 1:
            raise NotElastic("the model is compiled with steps_per_execution")
        if internals.uses_strategy(self.model):
            raise NotElastic("the model uses a tf.distribute strategy")
        if keras.config.max_epochs() or keras.config.max_steps_per_epoch():
            raise NotElastic("Keras is set to cut epochs or steps short")
