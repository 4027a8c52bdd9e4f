"""Twelve steps. From the ninth on, each needs NEED MiB at once. It waits at the step in the file GATE."""

import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


class Appetite(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        while self.steps >= int(Path(os.environ["GATE"]).read_text()):
            time.sleep(0.01)
        if self.steps >= 9:
            tf.fill([int(os.environ["NEED"]) << 18], 1.0)


x, y = np.random.normal(size=(32, 5)), np.random.uniform(size=(32, 1))
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=8, epochs=3, callbacks=[Appetite()], verbose=0)
