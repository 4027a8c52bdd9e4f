"""Notices a callback that changes what a step is, as opposed to the values of its variables."""

from typing import Any

from elastrain.training import internals


class ModelWatch:
    """Keras traces its step at the first batch, and again only if it is compiled anew. We trace earlier."""

    def __init__(self, model: Any) -> None:
        model.make_train_function()
        self._model = model
        self._optimizer, self._function = model.optimizer, model.train_function
        self._settings = self._present_settings()

    def change(self, is_first_step: bool) -> str:
        """As a clause, or empty."""
        if self._model.optimizer is not self._optimizer or self._model.train_function is not self._function:
            return "a callback compiled the model again"
        if is_first_step:
            present = self._present_settings()
            for (layer, name), value in self._settings.items():
                if present.get((layer, name), value) != value:
                    return f"a callback changed {layer}.{name.lstrip('_')} before the first step"
        return ""

    def _present_settings(self) -> dict[tuple[str, str], object]:
        return {
            (layer.name, name): value
            for layer in internals.all_layers(self._model)
            for name, value in vars(layer).items()
            if isinstance(value, int | float | str)
            and (name == "_trainable" or not name.startswith(("_", "stop_")))
        }
