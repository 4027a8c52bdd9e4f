"""A small model. With --slowly it takes a step a second, until /tmp/hurry exists."""

import os
import sys
import time

import keras
import numpy as np


class Brake(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if "--slowly" in sys.argv and not os.path.exists("/tmp/hurry"):
            time.sleep(1)

    def on_epoch_end(self, epoch, logs=None):
        print(f"epoch {epoch}")


x, y = np.random.normal(size=(128, 5)), np.random.uniform(size=(128, 1))
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=64, epochs=350, callbacks=[Brake()], verbose=0)
