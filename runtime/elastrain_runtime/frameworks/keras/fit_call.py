"""The arguments of one call to `fit`."""

from collections.abc import Callable
from typing import Any

import keras

from elastrain_runtime.core.errors import NotElastic
from elastrain_runtime.frameworks.keras import internals
from elastrain_runtime.frameworks.keras.inputs.batches import Input


class FitCall:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises what Keras would for a wrong call."""
        bound = internals.FIT_SIGNATURE.bind(model, *args, **kwargs)
        bound.apply_defaults()
        internals.require_compiled(model)
        given = self._given = {name: value for name, value in bound.arguments.items() if name != "self"}
        self.model = model
        self.epochs: int = given["epochs"]
        self.initial_epoch: int = given["initial_epoch"]
        self.verbose, self.callbacks = given["verbose"], given["callbacks"]
        self.validation_freq = given["validation_freq"]

        data, validation = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
        if given["validation_split"] and validation is None:
            data, validation = internals.train_validation_split(data, given["validation_split"])
        self.training = Input(
            *data, given["batch_size"], given["steps_per_epoch"], given["class_weight"], given["shuffle"]
        )
        self.validation: Input | None = None
        if validation is not None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(validation)
            size = given["validation_batch_size"] or given["batch_size"]
            self.validation = Input(x, y, sample_weight, size, given["validation_steps"])

    def require_elastic(self) -> None:
        if self.model.run_eagerly:
            raise NotElastic("the model is compiled with run_eagerly")
        if self.model.steps_per_execution != 1:
            raise NotElastic("the model is compiled with steps_per_execution")
        if internals.uses_strategy(self.model):
            raise NotElastic("the model uses a tf.distribute strategy")
        called = ["make_train_function"] + ["evaluate", "make_test_function"] * bool(self.validation)
        if own := [name for name in called if internals.has_own(self.model, name)]:
            raise NotElastic(f"the model has its own {own[0]}")
        if keras.config.max_epochs() or keras.config.max_steps_per_epoch():
            raise NotElastic("Keras is set to cut epochs or steps short")

    def hand_to(self, keras_fit: Callable[..., Any]) -> Any:
        """With the inputs as they are now: a look at a generator takes batches out of it."""
        inputs = {"x": self.training.x, "y": self.training.y, "sample_weight": self.training.sample_weight}
        if self.validation:
            inputs["validation_data"] = self.validation.x, self.validation.y, self.validation.sample_weight
        return keras_fit(self.model, **self._given | inputs)
