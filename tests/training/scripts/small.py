"""30 steps of a small model, with a twist chosen by the first argument."""

import os
import sys

import quick_start  # noqa: F401

# isort: split
import keras
import numpy as np
from gate import Gate

import elastrain

twist = sys.argv[1] if len(sys.argv) > 1 else ""
x, y = np.random.normal(size=(80, 5)), np.random.uniform(size=(80, 1))
if twist == "unrepeatable-data":
    x[0, 0] = os.getpid() / 1e7
if twist == "chief-only":
    assert elastrain.is_chief(), "only the chief gets this far"


class Broken(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if twist == "chatty":
            print(batch)

    def on_epoch_end(self, epoch, logs=None):
        if twist == "broken":
            raise ValueError("the user's own mistake")


model = keras.Sequential(
    [keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1, activation="sigmoid")]
)
model.compile("adam", "dice" if twist == "dice" else "mse", run_eagerly=twist == "eager")
model.fit(x, y, batch_size=8, epochs=3, callbacks=[Gate(), Broken()], verbose=0)
