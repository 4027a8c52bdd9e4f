"""How the objects of Keras and TensorFlow hold Python state."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.holders import Holder, Slots
from elastrain_runtime.frameworks.keras import internals, tf_internals
from elastrain_runtime.frameworks.keras.tensors import array_of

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
_UNCHANGING = (
    tf.Tensor, tf.SparseTensor, tf.RaggedTensor, tf.DType, tf.TensorShape, tf.TypeSpec,
    tf.lookup.StaticHashTable, tf.lookup.StaticVocabularyTable, tf.types.experimental.ConcreteFunction,
    keras.KerasTensor, keras.Operation, keras.Initializer, keras.DTypePolicy, keras.InputSpec,
    tf.distribute.Strategy,
)  # fmt: skip
_CHECKPOINT = dataclasses.replace(
    holders.content(tf_internals.saves_of, tf_internals.set_saves_of, tf_internals.saves_of),
    leads_to=tf_internals.saved_by,
)
_DATASET = holders.content(tf_internals.passes_over, tf_internals.make_passes_over, tf_internals.passes_over)


def holder_of(thing: Any, names: set[str]) -> Holder | None:
    if isinstance(thing, keras.callbacks.ProgbarLogger | keras.utils.Progbar | tf.summary.SummaryWriter):
        return holders.SERVICE
    if isinstance(thing, keras.callbacks.Callback):
        left_out = {name for kind, own in _OF_THIS_PROCESS.items() if isinstance(thing, kind) for name in own}
        return holders.attributes(lambda name: name not in left_out)
    if isinstance(thing, (*_PARTS_OF_A_MODEL, keras.utils.PyDataset)):
        return _settings(names)
    if isinstance(thing, tf.Variable):
        return holders.FIXED if thing.dtype == tf.string else _VARIABLE
    if isinstance(thing, internals.TRACKED) and (plain := holders.holder_of(thing)):
        return _tracked(plain)
    package = str(type(thing).__module__).partition(".")[0]
    if package not in ("keras", "tensorflow") or isinstance(thing, type | list | dict | set | type(tf)):
        return None
    return _of_a_library_object(thing, package)


def _of_a_library_object(thing: Any, package: str) -> Holder:
    if isinstance(thing, _UNCHANGING):
        return holders.FIXED
    if isinstance(thing, tf.random.Generator):
        return holders.through("state")
    if isinstance(thing, tf.types.experimental.PolymorphicFunction):
        return holders.through("python_function")
    if isinstance(thing, tf.data.Dataset):
        return _DATASET
    if isinstance(thing, tf.train.Checkpoint):
        return _CHECKPOINT
    is_plain = package == "keras" or isinstance(thing, tf.train.CheckpointManager | tf.Module)
    is_plain &= hasattr(thing, "__dict__") and not isinstance(thing, Iterator)
    return holders.attributes() if is_plain else holders.OPAQUE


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
