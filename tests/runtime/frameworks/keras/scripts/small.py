"""30 steps of a small model, with a twist chosen by the first argument."""

import sys
import time

import quick_start  # noqa: F401

# isort: split
import keras
import numpy as np
from gate import Gate

twist = sys.argv[1] if len(sys.argv) > 1 else ""
x, y = np.random.normal(size=(80, 5)), np.random.uniform(size=(80, 1))
if twist == "unrepeatable-data":
    x[0, 0] = time.time() % 1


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
if twist == "batch-norm":
    model.add(keras.layers.BatchNormalization())
    x, y = np.tile(x, (8, 1)), np.tile(y, (8, 1))
model.compile("adam", "dice" if twist == "dice" else "mse", run_eagerly=twist == "eager")
model.fit(x, y, batch_size=len(x) // 10, epochs=3, callbacks=[Gate(), Broken()], verbose=0)
