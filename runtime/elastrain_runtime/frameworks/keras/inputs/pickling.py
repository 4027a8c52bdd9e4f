"""How TensorFlow's and Keras's objects are treated when the script's Python code is pickled."""

import sys
from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.effects import Uncuttable


def rule(thing: Any) -> Any:
    """Training changes models and variables at each step, without a callback that would be noticed."""
    keras = sys.modules.get("keras")
    if keras and isinstance(thing, keras.Model):
        raise Uncuttable("its Python code refers to a model")
    if isinstance(thing, tf.Variable) or (keras and isinstance(thing, keras.Variable | keras.Layer)):
        raise Uncuttable(f'its Python code refers to "{thing.name}", which can change during training')
    if internals.is_grain(thing) and hasattr(type(thing), "parents"):
        return internals.without_cached_values(thing)
    if thing is internals.autograph_module():
        return internals.autograph_module, ()
    return NotImplemented
