"""data_serve.py IMAGES DISPATCHER: both a data worker and a tf.data service worker. It prints its address."""

import sys

import data_pipelines
import keras
import tensorflow as tf
from elastrain.data.server import BatchServer
from elastrain.data.wire import Access
from elastrain.training.fit_call import FitCall
from elastrain.training.inputs import Inputs

ACCESS = Access("benchmark", 0)


def inputs_of(folder: str) -> Inputs:
    keras.utils.set_random_seed(0)
    model = keras.Sequential()
    model.compile("sgd")
    inputs = Inputs(FitCall(model, (data_pipelines.jpegs(folder),), {}), exact=True)
    inputs.remotes.access = ACCESS
    return inputs


if __name__ == "__main__":
    ours = BatchServer("127.0.0.1", ACCESS, inputs_of(sys.argv[1]).opened)
    service = tf.data.experimental.service
    theirs = service.WorkerServer(service.WorkerConfig(sys.argv[2]))
    print(ours.address, flush=True)
    sys.stdin.read()
