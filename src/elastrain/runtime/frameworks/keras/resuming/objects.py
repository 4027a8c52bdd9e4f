"""How the objects of Keras and TensorFlow hold Python state."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.runtime.core.checkpoints import holders
from elastrain.runtime.core.checkpoints.holders import Holder, Slots
from elastrain.runtime.core.checkpoints.python_state import PythonState
from elastrain.runtime.data.generators import global_generators
from elastrain.runtime.frameworks.keras import internals, tf_internals
from elastrain.runtime.frameworks.keras.fit_loop import FitLoop, Logs
from elastrain.runtime.frameworks.keras.program import array_of
from elastrain.runtime.frameworks.keras.variables import distinct, optimizer_variables

# They describe what is open in this process, and `on_train_begin` sets them up again.
_OF_THIS_PROCESS = {
    keras.callbacks.CSVLogger: {"append_header", "writer", "csv_file"},
    keras.callbacks.TensorBoard: internals.TENSORBOARD_PROCESS_STATE,
    keras.callbacks.CallbackList: {"_executor", "_futures", "_progbar"},
}
_PARTS_OF_A_MODEL = (
    keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.Variable, keras.random.SeedGenerator,
)  # fmt: skip
_VARIABLE = holders.content(
    lambda variable: variable.numpy(),
    lambda variable, value: variable.assign(value),
    lambda variable: holders.checksum(array_of(variable.read_value())),
)
_KERAS_GENERATOR = holders.content(
    lambda _: internals.global_seed_state(),
    lambda _, state: internals.set_global_seed_state(state),
    lambda _: object(),
)


class _KerasGenerator:
    """It stands for the one behind `keras.random`, which may not exist yet."""


class Objects:
    """`saved` are the variables that a checkpoint holds anyway."""

    def __init__(self, loop: FitLoop) -> None:
        call, model = loop.call, loop.call.model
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
        self.state = PythonState(roots, self._holder_of, _reduced)

    def name_variables(self, saved: Sequence[Any], model: Any) -> None:
        """After each trace, which may have made new ones."""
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
        if any(thing is each for each in self._inputs):  # the input's own log brings it back
            return holders.FIXED
        if isinstance(thing, keras.callbacks.ProgbarLogger | keras.utils.Progbar):
            return holders.SERVICE
        if isinstance(thing, keras.callbacks.Callback):
            left_out = {
                name for kind, own in _OF_THIS_PROCESS.items() if isinstance(thing, kind) for name in own
            }
            return holders.attributes(lambda name: name not in left_out)
        if isinstance(thing, (*_PARTS_OF_A_MODEL, keras.utils.PyDataset)):
            return _settings(names)
        if isinstance(thing, tf.Variable):
            return holders.FIXED if id(thing) in self._saved or thing.dtype == tf.string else _VARIABLE
        if isinstance(thing, internals.TRACKED) and (plain := holders.holder_of(thing)):
            return _tracked(plain)
        if isinstance(thing, type | list | dict | set) or holders.is_scripts_class(type(thing)):
            return None
        return _of_a_library_object(thing)


def _settings(names: set[str]) -> Holder:
    """Private attributes are Keras's bookkeeping, unless the script's own code names them."""

    def is_kept(name: str) -> bool:
        if name.startswith("_"):
            return name in names or name in internals.LEADS_TO_STATE
        return name != "built" and not name.endswith("_function")

    def attributes(thing: Any, of_structure: bool) -> Slots:
        kept = ((name, value) for name, value in list(vars(thing).items()) if is_kept(name))
        return {name: value for name, value in kept if _is_structure(value) == of_structure}

    return Holder(
        lambda thing: attributes(thing, of_structure=False),
        lambda thing, slots: vars(thing).update(
            {k: v for k, v in slots.items() if not _is_structure(vars(thing).get(k))}
        ),
        goes_by_names=True,
        leads_to=lambda thing: attributes(thing, of_structure=True),
    )


def _tracked(plain: Holder) -> Holder:
    """A layer's list or dictionary, which holds state unless it holds a part of the model."""
    return Holder(
        lambda thing: {} if _is_structure(thing) else plain.read(thing),
        lambda thing, slots: _is_structure(thing) or plain.write(thing, slots),
        leads_to=lambda thing: plain.read(thing) if _is_structure(thing) else {},
    )


def _is_structure(value: Any) -> bool:
    """What building makes, and a resume therefore makes again. Variables get their values later."""
    if isinstance(value, list | tuple | dict | set):
        return any(map(_is_structure, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_PARTS_OF_A_MODEL, tf.Variable, keras.InputSpec))


def _of_a_library_object(thing: Any) -> Holder | None:
    if str(type(thing).__module__).partition(".")[0] not in ("keras", "tensorflow"):
        return None
    if isinstance(thing, tf.random.Generator):
        return holders.through("state")
    if isinstance(thing, tf.types.experimental.PolymorphicFunction):
        return holders.through("python_function")
    if isinstance(thing, tf.summary.SummaryWriter):
        return holders.SERVICE
    if isinstance(
        thing, Iterator | tf.lookup.experimental.MutableHashTable | tf.lookup.experimental.DenseHashTable
    ):
        return holders.OPAQUE
    return (
        holders.attributes()
        if isinstance(thing, keras.optimizers.schedules.LearningRateSchedule)
        else holders.FIXED
    )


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
