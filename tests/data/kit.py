"""Trainers and data workers in one process. Each builds its own input, as a script run anew would."""

import contextlib
import itertools
import threading

import keras
import numpy as np
import tensorflow as tf

from elastrain.data.server import BatchServer
from elastrain.data.wire import Access
from elastrain.training.batches import WHOLE, Place, Share, digest_of_arrays, leaves_of
from elastrain.training.fit_call import FitCall
from elastrain.training.inputs import Inputs

__all__ = ["WHOLE", "Access", "FitCall", "Inputs", "Place", "Share", "keras", "tf"]

SEED = 5
ACCESS = Access("secret", 0)
_ids = itertools.count(1)
MODEL = keras.Sequential()
MODEL.compile("sgd")


def built(build):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)
    return build()


def opened(build, access=ACCESS, **arguments):
    inputs = Inputs(FitCall(MODEL, (built(build),), {"epochs": 2} | arguments), exact=True)
    inputs.remotes.access = access
    return inputs


def plain(build, epochs=1):
    dataset = built(build)
    return [[np.asarray(leaf) for leaf in leaves_of(batch)] for _ in range(epochs) for batch in dataset]


def epoch_of(inputs, epoch=0, before_batch=lambda index: None, seed=SEED):
    batches = []
    for index in itertools.count():
        before_batch(index)
        if index == inputs.training.count:
            return batches
        if (batch := inputs.training.batch(seed, Place(epoch, index, epoch, index))) is None:
            return batches
        batches.append(batch.rows())


def epochs_of(build, epochs=2, **arguments):
    with contextlib.closing(opened(build, **arguments)) as inputs:
        assert inputs.opened, inputs.sentences
        return [epoch_of(inputs, epoch) for epoch in range(epochs)]


def digests(batches):
    return [digest_of_arrays(batch) for batch in batches]


class DataWorker:
    """It can be frozen, and counts the batches that it has made."""

    def __init__(self, build, access=ACCESS, **arguments):
        self.inputs, self.made = opened(build, **arguments), 0
        self.thawed = threading.Event()
        self.thawed.set()
        source = self.inputs.opened["training"].source
        make = source.make

        def counted(order):
            self.thawed.wait()
            piece = make(order)
            self.made += 1
            return piece

        source.make = counted
        self.server = BatchServer("127.0.0.1", access, self.inputs.opened)
        self.address = next(_ids), self.server.address

    def close(self):
        self.thawed.set()
        self.server.close()


def use(inputs, workers):
    inputs.remotes.use([worker.address for worker in workers], are_trainers=False)
