"""One fit for each model named, from here or from `models`. It sets no seed."""

import hashlib
import sys
from pathlib import Path

import quick_start  # noqa: F401

# isort: split
import keras
import models
import numpy as np
import tensorflow as tf
from gate import Gate


def dataset_that_shares_its_shuffle_with_validation(rng):
    model, _ = models.nine_rows_in_batches_of_eight(rng)
    jitter = keras.layers.GaussianNoise(0.1)
    rows = tf.data.Dataset.from_tensor_slices(
        (rng.normal(size=(30, 5)).astype("f"), rng.uniform(size=30))
    ).shuffle(30)
    training = rows.skip(6).batch(8).map(lambda x, y: (jitter(x, training=True) + tf.random.normal(()), y))
    return model, {"x": training, "validation_data": rows.take(6).batch(2)}


class Augmenting(models.Rolling):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.normal(size=x.shape), y


def py_dataset_that_augments(rng):
    model, _ = models.nine_rows_in_batches_of_eight(rng)
    x, y = rng.normal(size=(21, 5)), rng.uniform(size=(21, 1))
    draws_too = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: np.random.normal())
    return model, {"x": Augmenting(x, y), "validation_data": Augmenting(x, y), "callbacks": [draws_too]}


def averaged_weights_swapped_in_for_validation(rng):
    model, arguments = models.unused_weight_with_decay_clipping_and_ema(rng)
    validation = {"validation_data": (arguments["x"], arguments["y"]), "validation_batch_size": 3}
    return model, arguments | validation | {"callbacks": [keras.callbacks.SwapEMAWeights()]}


gate, lines = Gate(), []
for name in sys.argv[1:]:
    model, arguments = (globals().get(name) or getattr(models, name))(np.random.default_rng())
    callbacks = [gate, *arguments.pop("callbacks", [])]
    history = model.fit(**{"verbose": 0, "epochs": 2, "batch_size": 8} | arguments, callbacks=callbacks)
    state = b"".join(variable.numpy().tobytes() for variable in model.weights + model.optimizer.variables)
    lines.append(f"{gate.steps} {name} {hashlib.sha256(state).hexdigest()} {history.history}")
Path("fits.txt").write_text("\n".join(lines))
