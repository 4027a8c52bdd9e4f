"""6 steps on a PyDataset, then 200 on tf.data. Each process notes the rows that it prepares."""

import quick_start  # noqa: F401, I001

import os

import keras
import numpy as np
import tensorflow as tf
from gate import Gate

ROWS = 800
x, y = np.random.normal(size=(ROWS, 5)).astype("float32"), np.random.normal(size=ROWS).astype("float32")


class Rolling(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return x[8 * index : 8 * index + 8] + np.random.normal(size=(8, 5)), y[8 * index : 8 * index + 8]

    def on_epoch_end(self):
        np.random.shuffle(y)  # which the second fit sees


def note(row):
    with open(os.path.join(os.environ["NOTES"], str(os.getpid())), "a") as notes:
        print(row, file=notes)
    return np.float32(np.random.normal())


def load(row, features, target):
    shift = tf.ensure_shape(tf.numpy_function(note, [row], tf.float32), ())
    return features + shift + tf.random.normal([5]), target


model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
draws_too = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: model.optimizer.learning_rate.assign(np.random.uniform(0, 0.01))
)
callbacks = [Gate(), draws_too]
model.fit(Rolling(), epochs=2, callbacks=callbacks, verbose=0)

rows = tf.data.Dataset.from_tensor_slices((np.arange(ROWS), x, y))
validation = rows.take(16).batch(4).map(lambda row, features, target: (features, target))
training = rows.map(load).shuffle(ROWS).batch(8)
model.fit(training, validation_data=validation, epochs=2, callbacks=callbacks, verbose=0)
