"""Cuts an input if that can be done, and tries the result."""

import hashlib
import time
from dataclasses import dataclass

import keras
import tensorflow as tf

from elastrain.data import internals, sharing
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
    if source.python_code:
        callbacks = getattr(call.callbacks, "callbacks", call.callbacks) or []
        sharing.require_apart(source.python_code, call.model, keras.tree.flatten(callbacks))
        generators.adopt(sharing.objects_within_reach(source.python_code))
        with generators.discovering():
            source.make(_TRIAL)
        if isinstance(source, Indexed):
            source.require_independent_batches()
    began = time.monotonic()
    sample = source.make(_TRIAL)
    seconds = time.monotonic() - began
    if not sample.batch_rows:
        raise Uncuttable("it is empty")
    content = digest_of_arrays(sample.arrays)
    if source.python_code and digest_of_arrays(source.make(_TRIAL).arrays) != content:
        raise Uncuttable("its Python code keeps state: asked twice for one batch, it gave two different ones")
    marks = [source.count, source.digest(), content]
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
    elif not is_grain:
        raise Uncuttable("it comes from a generator")
    return Indexed(given, name, generators)
