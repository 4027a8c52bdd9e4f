"""Reads what checkpoints of formats 1 and 2 hold about a call to `fit`, apart from its inputs."""

import contextlib
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.manifest import Entry
from elastrain_runtime.core.checkpoints.renames import Renames
from elastrain_runtime.frameworks.keras import internals
from elastrain_runtime.frameworks.keras.fit_loop import FitLoop
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Input, Layout
from elastrain_runtime.frameworks.keras.resuming.old_names import place_of
from elastrain_runtime.frameworks.keras.steps.sample import Sample

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_OF_THE_OLD_PROCESS = {"append_header", "writer", "csv_file", *internals.TENSORBOARD_PROCESS_STATE}
_OTHER_ARITHMETIC = "its checkpoint is of release 0.2 or earlier, which computed this step otherwise"


class _NotReadable(Exception):
    pass


def trace(entry: Entry, loop: FitLoop) -> str:
    """They hold no batch, so the steps are traced on zeros.

    Returns a clause if the arithmetic has changed.
    """
    call, steps, inputs = loop.call, loop.steps, loop.inputs
    parts = int(entry.old["fingerprint"]["model"].split()[0]) if entry.old else 0
    verdict = "it was whole when the job began" if parts == 1 else ""
    sample_of = _any_rows if parts == 1 else _zeros
    steps.trace("training", sample_of(inputs.training.layout, call.training), verdict)
    if inputs.validation and call.validation:
        steps.trace("validation", sample_of(inputs.validation.layout, call.validation))
    is_the_same = steps.parts.number == parts and (not steps.in_parts or steps.in_parts.cut.is_a_plain_mean)
    return "" if is_the_same or entry.outcome == "finished" or not entry.old else _OTHER_ARITHMETIC


def _any_rows(layout: Layout, given: Input) -> Sample:
    """They traced a whole step for any number of rows, which rounds otherwise than a trace for one number."""
    return Sample(tuple(tuple(spec.shape.as_list()) for spec in layout.specs), [])


def _zeros(layout: Layout, given: Input) -> Sample:
    rows = layout.batch_size or given.batch_size or 32
    shapes = [
        [rows, *(8 if n is None else n for n in s.shape[1:])] if s.shape.rank else [] for s in layout.specs
    ]
    tensors = [tf.zeros(shape, spec.dtype) for shape, spec in zip(shapes, layout.specs, strict=True)]
    return Sample.of(Batch([np.asarray(each.numpy()) for each in tensors]))


def with_roles(layout: list[Any], present: list[Any]) -> list[Any]:
    """Their variables are in the same order as ours, but say nothing of what each is for."""
    if any(role for role, _, _ in layout):
        return layout
    roles = [role for role, _, _ in present]
    first, last = [r for r in roles if r not in ("other", "metric")], [r for r in roles if r == "metric"]
    guessed = [*first, *["other"] * (len(layout) - len(first) - len(last)), *last]
    return [[role, *each[1:]] for role, each in zip(guessed, layout, strict=False)]


def learn_renames(entry: Entry, loop: FitLoop, renames: Renames, root: str) -> None:
    for callback, state in _paired(entry, loop):
        for name, encoded in state["given_text"].items():
            if isinstance(now := vars(callback).get(name), str | PurePath):
                renames.learn("", {name: str(_decoded(encoded, bytes.fromhex, root))}, {name: str(now)})


def restore(entry: Entry, loop: FitLoop, read: Callable[[str], bytes], root: str) -> str:
    """Returns a clause if something could not be put back."""
    values, missed = entry.old["values"], []
    for callback, state in _paired(entry, loop):
        for name, encoded in state["attributes"].items():
            try:
                if name not in _OF_THE_OLD_PROCESS:
                    present = vars(callback).get(name)
                    vars(callback)[name] = _in_place_of(present, _decoded(encoded, read, root, present))
            except _NotReadable:
                missed.append(f"{state['type']}.{name}")
        for path, saved in state.get("outer", {}).items():
            try:
                present, assign = place_of(callback, path)
                value = _decoded(saved["value"], read, root, present)
                assign(value if saved["assigned"] else _in_place_of(present, value))
            except (_NotReadable, LookupError):
                missed.append(path)
    with contextlib.suppress(_NotReadable):
        loop.logs.of_step = _decoded(values["logs"], read, root)
        loop.logs.of_epoch = _decoded(values.get("validation_logs", {"dict": []}), read, root)
    random.setstate(_decoded(values["python_random"], read, root))
    np.random.set_state(_decoded(values["numpy_random"], read, root))
    return f"its checkpoint is of release 0.2, whose copy of {missed[0]} cannot be put back" if missed else ""


def _paired(entry: Entry, loop: FitLoop) -> Iterator[tuple[Any, Any]]:
    unused = list(entry.old["callbacks"])
    for callback in loop.callbacks.callbacks:
        if state := next((each for each in unused if each["type"] == type(callback).__name__), None):
            unused.remove(state)
            yield callback, state


def _in_place_of(present: Any, value: Any) -> Any:
    """`present` with the content of `value` where that can be, since others may hold it too."""
    kinds = (list, dict, set, deque, np.ndarray)
    is_alike = any(isinstance(present, kind) and isinstance(value, kind) for kind in kinds)
    if is_alike and getattr(value, "shape", ()) == getattr(present, "shape", ()):
        holder = holders.holder_of(present)
        assert holder
        holder.write(present, holder.read(value))
        return present
    return value


def _decoded(encoded: Any, read: Callable[[str], bytes], root: str, present: Any = None) -> Any:
    def inner(item: Any, present: Any = None) -> Any:
        return _decoded(item, read, root, present)

    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "under_root":
            return root + content
        case "deque":
            return deque(inner(content[0]), content[1])
        case "dict":
            known = present if isinstance(present, dict) else {}
            return {inner(key): inner(item, known.get(inner(key))) for key, item in content}
        case "path":
            return Path(inner(content))
        case "tensor":
            return tf.constant(inner(content))
        case "scalar":
            return np.frombuffer(bytes.fromhex(content[1]), content[0])[0]
        case "array":
            return np.frombuffer(read(content[2]), content[0]).reshape(content[1]).copy()
        case "function":
            return getattr(sys.modules.get(content[0]), content[1], None)
        case "variable" if isinstance(present, tf.Variable | keras.Variable):
            present.assign(inner(content))
            return present
        case "variable":
            return tf.Variable(inner(content), trainable=False)
        case "variables_of" if len(getattr(present, "variables", ())) == len(content["list"]):
            for variable, value in zip(present.variables, content["list"], strict=True):
                inner(value, variable)
            return present
        case "numpy_generator" if isinstance(present, np.random.Generator):
            present.bit_generator.state = inner(content)
            return present
        case "generator" if isinstance(present, np.random.RandomState | random.Random):
            (present.setstate if isinstance(present, random.Random) else present.set_state)(inner(content))
            return present
        case "list" | "tuple" | "set" | "frozenset":
            items = itertools.chain(
                present if isinstance(present, list | tuple) else [], itertools.repeat(None)
            )
            return _CONTAINERS[kind](map(inner, content, items))
    raise _NotReadable
