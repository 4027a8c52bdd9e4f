"""Cuts an input if that can be done, and tries the result."""

import hashlib
import time
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

import keras
import tensorflow as tf

from elastrain.data import internals
from elastrain.data.generators import Generators
from elastrain.data.indexed import Indexed
from elastrain.data.pipeline import Pipeline
from elastrain.data.source import Order, Piece, Source, Uncuttable
from elastrain.training.batches import WHOLE, Place, digest_of_arrays
from elastrain.training.fit_call import FitCall, Input

_TRIAL = Order(0, Place(-1, 0, 0, 0), WHOLE)  # before the first epoch, so that no hook runs


@dataclass(frozen=True)
class Opened:
    name: str
    source: Source
    sample: Piece
    sample_seconds: float
    digest: str
    """Equal in two processes that would make the same batches, as far as one batch can show."""


def open_input(call: FitCall, given: Input, name: str, generators: Generators, exact: bool) -> Opened:
    """Raises Uncuttable, or whatever the script's code raises for the first batch."""
    source = _source_of(call, given, name, generators, exact)
    if source.calls_python:
        with generators.discovering():
            source.make(_TRIAL)
    began = time.monotonic()
    sample = source.make(_TRIAL)
    seconds = time.monotonic() - began
    if not sample.batch_rows:
        raise Uncuttable("it is empty")
    content = digest_of_arrays(sample.arrays)
    if source.calls_python and digest_of_arrays(source.make(_TRIAL).arrays) != content:
        raise Uncuttable("its Python code keeps state: asked twice for one batch, it gave two different ones")
    marks = [source.count, source.digest(), content if exact else [array.shape for array in sample.arrays]]
    return Opened(name, source, sample, seconds, hashlib.sha256(repr(marks).encode()).hexdigest())


def _source_of(call: FitCall, given: Input, name: str, generators: Generators, exact: bool) -> Source:
    is_grain = internals.is_grain(given.x)
    if (
        given.y is not None
        or given.sample_weight is not None
        or (is_grain and given.class_weight is not None)
    ):
        raise Uncuttable("Keras does not take these arguments with it")
    if isinstance(given.x, tf.data.Dataset):
        return Pipeline(given, name, generators)
    if isinstance(given.x, keras.utils.PyDataset):
        if call.validates_on_its_training_input:
            raise Uncuttable("one PyDataset serves both training and validation")
        if not exact and (given.x.workers > 1 or given.x.use_multiprocessing):
            raise Uncuttable("the job is not exact, and the PyDataset has workers of its own")
        callbacks = getattr(call.callbacks, "callbacks", call.callbacks) or []
        for callback in keras.tree.flatten(callbacks):
            if any(each is given.x for each in _known_to(callback)):
                raise Uncuttable(f"the callback {type(callback).__name__} refers to it, and may change it")
    elif not is_grain:
        raise Uncuttable("it comes from a generator")
    return Indexed(given, name, generators)


def _known_to(callback: Any) -> list[Any]:
    """Its attributes, and what its hooks name. Callbacks run on the chief alone."""
    known = [
        *vars(callback).values(),
        *(each for kind in type(callback).__mro__ for each in vars(kind).values()),
    ]
    for each in list(known):
        if isinstance(each, FunctionType):
            codes = [each.__code__, *(code for code in each.__code__.co_consts if isinstance(code, CodeType))]
            known += [each.__globals__.get(name) for code in codes for name in code.co_names]
            known += [*(each.__defaults__ or ()), *map(_content_of, each.__closure__ or ())]
        elif isinstance(each, MethodType):
            known.append(each.__self__)
        elif isinstance(each, list | tuple | dict):
            known += each.values() if isinstance(each, dict) else each
    return known


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
