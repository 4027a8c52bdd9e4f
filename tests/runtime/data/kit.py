"""Reads inputs as the training loop does, with no model. Each is built anew, as by a script run again."""

import contextlib
import itertools
import json

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.recipe import digest_of
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Place, leaves_of
from elastrain_runtime.frameworks.keras.inputs.opening import Inputs
from tests.support.waiting import wait_for

__all__ = ["Input", "Inputs", "Makers", "Place", "keras", "tf"]

SEED = 5


def built(build):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)
    return build()


@contextlib.contextmanager
def deterministic_kernels():
    from tensorflow.python.framework import config

    config.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()


@contextlib.contextmanager
def opened(build, *, steps=None, shuffle=True, epochs=2, seed=SEED, seeded=False, makers=None, **more):
    """`build` gives the training input, or a dictionary of the fields of `Input`."""
    x = built(build)
    fields = {"y": None, "sample_weight": None, "batch_size": None, "steps": steps, "shuffle": shuffle}
    training = Input(**fields | (x if isinstance(x, dict) else {"x": x}))
    with deterministic_kernels():
        inputs = Inputs(training, more.get("validation"), seed, epochs, True, makers or Makers(), seeded)
        with contextlib.closing(inputs):
            yield inputs


def plain(build, epochs=1):
    dataset = built(build)
    return [[np.asarray(leaf) for leaf in leaves_of(batch)] for _ in range(epochs) for batch in dataset]


def epoch_of(inputs, epoch=0, callback=None, start=0, stop=None):
    """`callback(epoch, index)` runs before each batch. With `stop`, the epoch is left unfinished."""
    reader, batches = inputs.training, []
    if not start:
        reader.begin_epoch()
    for index in itertools.count(start):
        if index == stop:
            return batches
        if callback:
            with inputs.holding_generators():
                callback(epoch, index)
        if index == reader.count or (batch := reader.batch(Place(epoch, index, epoch, index))) is None:
            reader.end_epoch(epoch)
            return batches
        batches.append(batch.arrays)


def epochs_of(build, epochs=2, callback=None, **arguments):
    with opened(build, epochs=epochs, **arguments) as inputs:
        return [epoch_of(inputs, epoch, callback) for epoch in range(epochs)]


def digests(batches):
    return [digest_of(batch) for batch in batches]


def paused(build, epoch, index, **arguments):
    """The snapshot before that batch, as it would come out of a checkpoint."""
    callback = arguments.pop("callback", None)
    with opened(build, **arguments) as inputs:
        for earlier in range(epoch):
            epoch_of(inputs, earlier, callback)
        epoch_of(inputs, epoch, callback, stop=index)
        return json.loads(json.dumps(inputs.snapshot()))


def resume(inputs, snapshot):
    """The first reason why it is not exact."""
    return inputs.difference_from(snapshot) or inputs.restore(snapshot) or inputs.confirm(snapshot)


def rows_seen_by_plain_keras(build, **arguments):
    """The first array of each batch that Keras's own `fit` trains on."""
    seen = []

    class Model(keras.Model):
        def call(self, x):
            return x

        def train_step(self, data):
            seen.append(np.asarray(leaves_of(data)[0]))
            return {}

    model = Model()
    model.compile(run_eagerly=True)
    x = built(build)
    with deterministic_kernels():
        for each in x if isinstance(x, list) else [x]:
            model.fit(each, verbose=0, **arguments)
    return [each.tolist() for each in seen]


class Counted:
    """A link that counts the batches that come back over it."""

    def __init__(self, link):
        self.link, self.made, self.send, self.close = link, 0, link.send, link.close

    def receive(self):
        header, arrays = self.link.receive()
        self.made += bool(arrays)
        return header, arrays


def makers_of(*links):
    makers = Makers()
    for link in links:
        makers.add(link, is_data_worker=True)
    return makers


def wait_for_trials(inputs, *links):
    """After an epoch's first batch. The epoch would be over before the workers had loaded anything."""
    wait_for(lambda: all(link.made for link in links) or "because" in inputs.sentences[0], 120)
    feed = inputs.training._feed  # it hears of an answer only after that has been counted
    wait_for(lambda: feed.helpers == len(links) or "because" in inputs.sentences[0])
    feed.clear()
