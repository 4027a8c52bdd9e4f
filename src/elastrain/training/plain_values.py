"""Python values as JSON and blobs. Nothing is pickled, so a checkpoint runs no code and outlives versions."""

import sys
import types
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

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
    if isinstance(value, types.FunctionType) and _function(value.__module__, value.__name__) is value:
        return {"function": [value.__module__, value.__name__]}
    raise NotPlain


def decode(encoded: Any, read: Callable[[str], bytes], root: str) -> Any:
    def inner(item: Any) -> Any:
        return decode(item, read, root)

    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "under_root":
            return root + content
        case "deque":
            return deque(inner(content[0]), content[1])
        case "dict":
            return {inner(key): inner(item) for key, item in content}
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
    return _CONTAINERS[kind](map(inner, content))


def _function(module: str, name: str) -> Any:
    """Only from a module that the script has imported itself."""
    return getattr(sys.modules.get(module), name, None)
