"""Python values as JSON and blobs. Nothing is pickled, so a checkpoint runs no code and outlives versions."""

import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAX_DEPTH = 20


class NotPlain(Exception):
    pass


def encode(value: Any, keep: Callable[[bytes], str], root: str, depth: int = 0) -> Any:
    """`keep` stores bytes and returns their name. Paths under `root` are made relative to it."""

    def inner(item: Any) -> Any:
        return encode(item, keep, root, depth + 1)

    if depth > _MAX_DEPTH:
        raise NotPlain
    if type(value) is str and value.startswith(root):
        return {"under_root": value.removeprefix(root)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _CONTAINERS.values():
        return {type(value).__name__: [inner(item) for item in value]}
    if type(value) is deque:
        return {"deque": [inner(list(value)), value.maxlen]}
    if isinstance(value, dict):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    if isinstance(value, PurePath):
        return {"path": inner(str(value))}
    if isinstance(value, tf.Tensor) and hasattr(value, "numpy"):
        return {"tensor": inner(np.asarray(value.numpy()))}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"scalar": [value.dtype.name, value.tobytes().hex()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.shape, keep(value.tobytes())]}
    if isinstance(value, tf.Variable | keras.Variable):
        return {"variable": inner(np.asarray(value.numpy()))}
    if isinstance(value, keras.Layer | keras.Metric):
        return {"variables_of": inner(list(value.variables))}
    if isinstance(value, np.random.Generator):
        return {"numpy_generator": inner(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState | random.Random):
        return {
            "generator": inner(value.getstate() if isinstance(value, random.Random) else value.get_state())
        }
    if isinstance(value, types.FunctionType) and _function(value.__module__, value.__name__) is value:
        return {"function": [value.__module__, value.__name__]}
    raise NotPlain


def decode(encoded: Any, read: Callable[[str], bytes], root: str, present: Any = None) -> Any:
    """Variables, layers and generators are set in place, so `present` has to hold them. Raises NotPlain."""

    def inner(item: Any, present: Any = None) -> Any:
        return decode(item, read, root, present)

    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "under_root":
            return root + content
        case "deque":
            return deque(inner(content[0]), content[1])
        case "dict":
            by_key = present if isinstance(present, dict) else {}
            return {inner(key): inner(item, by_key.get(inner(key))) for key, item in content}
        case "path":
            return Path(inner(content))
        case "tensor":
            return tf.constant(inner(content))
        case "scalar":
            return np.frombuffer(bytes.fromhex(content[1]), content[0])[0]
        case "array":
            return np.frombuffer(read(content[2]), content[0]).reshape(content[1]).copy()
        case "function":
            return _function(*content)
        case "variable" if isinstance(present, tf.Variable | keras.Variable):
            present.assign(inner(content))
            return present
        case "variable":
            return tf.Variable(inner(content), trainable=False)
        case "variables_of" if (
            len(getattr(present, "variables", [None])) == len(content["list"]) and present is not None
        ):
            inner(content, list(present.variables))
            return present
        case "numpy_generator":
            generator = present if isinstance(present, np.random.Generator) else np.random.default_rng(0)
            generator.bit_generator.state = inner(content)
            return generator
        case "generator" if isinstance(present, np.random.RandomState | random.Random):
            (present.setstate if isinstance(present, random.Random) else present.set_state)(inner(content))
            return present
        case "variables_of" | "generator":
            raise NotPlain
    known = itertools.chain(present if isinstance(present, list | tuple) else [], itertools.repeat(None))
    return _CONTAINERS[kind](map(inner, content, known))


def in_place_of(present: Any, value: Any) -> Any:
    """`present` with the content of `value` where that can be, since others may hold it too."""
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    elif isinstance(present, set) and isinstance(value, set):
        present.clear()
        present |= value
    elif isinstance(present, deque) and isinstance(value, deque) and present.maxlen == value.maxlen:
        present.clear()
        present += value
    else:
        return value
    return present


def _function(module: str, name: str) -> Any:
    """Only from a module that the script has imported itself."""
    return getattr(sys.modules.get(module), name, None)
