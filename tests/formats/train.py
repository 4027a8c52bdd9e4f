"""What the fixtures' paused job runs. With HOLD set, it slows down in its second fit, to be paused there."""

import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


class Hold(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(1 if os.getenv("HOLD") else 0)


x, y = np.random.normal(size=(40, 5)).astype("float32"), np.random.uniform(size=(40, 1)).astype("float32")
layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([*layers, keras.layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
model.fit(x, y, batch_size=8, epochs=2, verbose=0)
Path("between.txt").write_text("written between the two fits")

batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(8)
slowing = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)
callbacks = [Hold(), slowing, keras.callbacks.CSVLogger("epochs.csv")]
model.fit(batches, epochs=6, callbacks=callbacks, shuffle=False, verbose=0)
