"""The Python objects whose state a checkpoint of one call to `fit` holds."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.holders import Holder
from elastrain_runtime.core.checkpoints.python_state import PythonState
from elastrain_runtime.core.checkpoints.secrets import Secrets
from elastrain_runtime.data.generators import global_generators
from elastrain_runtime.frameworks.keras import internals, tf_internals
from elastrain_runtime.frameworks.keras.fit_loop import FitLoop, Logs
from elastrain_runtime.frameworks.keras.holders import holder_of
from elastrain_runtime.frameworks.keras.variables import distinct, optimizer_variables

_KERAS_GENERATOR = holders.content(
    lambda _: internals.global_seed_state(),
    lambda _, state: internals.set_global_seed_state(state),
    lambda _: object(),
)


class _KerasGenerator:
    """It stands for the one behind `keras.random`, which may not exist yet."""


class Objects:
    def __init__(self, loop: FitLoop, secrets: Secrets) -> None:
        tf_internals.count_passes()
        call, model = loop.call, loop.call.model
        self._model = model
        self._saved: set[int] = set()
        self._note_saved([*model.variables, *optimizer_variables(model), *model.metrics_variables])
        self._inputs = [
            each.x for each in (call.training, call.validation) if each and isinstance(each.x, Iterator)
        ]
        callbacks = [
            each for each in loop.callbacks.callbacks if not isinstance(each, keras.callbacks.ProgbarLogger)
        ]
        names = [type(each).__name__ for each in callbacks]
        numbered = [f"{name}#{n}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]
        generators = (*global_generators(), tf_internals.op_seeds(), _KerasGenerator())
        roots = [
            *zip(numbered, callbacks, strict=True),
            ("model", model),
            ("logs", loop.logs),
            ("random", generators),
        ]
        self.state = PythonState(roots, self._holder_of, self._reduced, secrets)

    def name_variables(self, saved: Sequence[Any]) -> None:
        """After each trace, which may have made new ones. A checkpoint holds their values anyway."""
        model = self._model
        self._note_saved(saved)
        wrappers = [*model.variables, *optimizer_variables(model), *model.metrics_variables]
        things = [*saved, *wrappers, *internals.all_layers(model), *model.metrics]
        self.state.name(
            (f"part {number} of {len(things)} of the model", each) for number, each in enumerate(things)
        )

    def _note_saved(self, variables: Sequence[Any]) -> None:
        self._saved |= set(map(id, distinct(variables)))

    def _holder_of(self, thing: Any, names: set[str]) -> Holder | None:
        if isinstance(thing, _KerasGenerator):
            return _KERAS_GENERATOR
        if isinstance(thing, Logs):
            return holders.attributes()
        if id(thing) in self._saved or any(
            thing is each for each in self._inputs
        ):  # these come back otherwise
            return holders.FIXED
        if self._is_a_view_of_the_model(thing):
            return holders.SERVICE
        return holder_of(thing, names)

    def _is_a_view_of_the_model(self, thing: Any) -> bool:
        """As a callback makes to look at a layer's output. It has no state of its own."""
        if not isinstance(thing, keras.Model) or any(thing is e for e in internals.all_layers(self._model)):
            return False
        return bool(thing.weights) and set(map(id, distinct(thing.variables))) <= self._saved

    def _reduced(self, thing: Any) -> Any:
        """Keras pickles an object by saving it, which loses a metric's values and whatever it shares."""
        if isinstance(thing, keras.Metric):
            return _metric, (type(thing), thing.get_config(), [each.numpy() for each in thing.variables])
        is_tied = isinstance(thing, keras.Layer) and self._saved & set(map(id, distinct(thing.variables)))
        if is_tied or isinstance(thing, keras.Optimizer):
            raise pickle.PicklingError
        return _reduced(thing)


def _metric(kind: Any, config: dict[str, Any], values: list[Any]) -> Any:
    metric = kind.from_config(config)
    for variable, value in zip(metric.variables, values, strict=True):
        variable.assign(value)
    return metric


def _reduced(thing: Any) -> Any:
    if isinstance(thing, keras.Variable):
        return _keras_variable, (thing.numpy(), thing.dtype, thing.trainable, thing.name)
    if isinstance(thing, tf.Variable):
        return tf.Variable, (thing.numpy(), thing.trainable)
    if isinstance(thing, internals.TRACKED):
        plain = next(kind for kind in (list, dict, set) if isinstance(thing, kind))
        return plain, (plain(thing),)
    if isinstance(thing, keras.KerasTensor) or tf.is_symbolic_tensor(thing):  # left behind by a trace
        return type(None), ()
    return NotImplemented


def _keras_variable(value: np.ndarray, dtype: str, trainable: bool, name: str) -> Any:
    return keras.Variable(value, dtype=dtype, trainable=trainable, name=name)
