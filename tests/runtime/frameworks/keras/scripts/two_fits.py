"""40 steps, a reload of the best weights from a file, and 20 more with a frozen layer. It sets no seed."""

import hashlib
import json
import os
import signal
from pathlib import Path

import quick_start  # noqa: F401

# isort: split
import keras
import numpy as np
import tensorflow as tf
from gate import Gate
from keras import layers

from elastrain_runtime.core.node import Node

rng = np.random.default_rng()
y = rng.integers(4, size=366)
x = rng.normal(size=(366, 8, 8, 1)) + np.random.normal(size=(4, 8, 8, 1))[y] * 0.3
noise = tf.Variable(0.0, trainable=False)  # a variable that Keras does not know of


class Jitter(layers.Layer):
    def call(self, inputs, training=False):
        return inputs + noise * tf.random.normal(tf.shape(inputs)) if training else inputs


class Meddler(keras.callbacks.Callback):
    """Assigns variables between steps, from a global generator."""

    def on_train_batch_begin(self, batch, logs=None):
        noise.assign(np.random.uniform(0, 0.1))


def digest():
    return hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()


def score(epoch, logs):
    logs["score"] = [0.5, 0.2, 0.4, 0.3][epoch]
    digests.append(digest())


def send_or_die_halfway(node, folder, digests, send=Node.write_blobs):
    order = Path(os.environ["GATE"] + ".die-in-a-save")
    if order.exists():
        order.unlink()
        send(node, folder, digests[: len(digests) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    send(node, folder, digests)


Node.write_blobs = send_or_die_halfway
digests = []
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        Jitter(),
        layers.Conv2D(8, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(4, activation="softmax"),
    ]
)
gate = Gate()
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
best = Path(os.environ["ELASTRAIN_OUTPUT_DIR"], "best.weights.h5")
callbacks = [
    gate,
    Meddler(),
    keras.callbacks.LambdaCallback(on_epoch_end=score),
    keras.callbacks.ModelCheckpoint(best, "score", mode="min", save_best_only=True, save_weights_only=True),
    keras.callbacks.BackupAndRestore("backup"),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    keras.callbacks.ReduceLROnPlateau(patience=1, cooldown=1, min_delta=0.5),
    keras.callbacks.CSVLogger("epochs.csv"),
]
# 292 rows in batches of 32 leave 4 for the last, and 290 leave 2: there, some parts are empty.
first = model.fit(x, y, batch_size=32, epochs=4, validation_split=0.2, callbacks=callbacks, verbose=2)

model.load_weights(best)
print(f"The best weights are those of epoch {digests.index(digest()) + 1}.")
model.layers[1].trainable = False
model.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy")
order = np.random.permutation(290)
second = model.fit(x[order], y[order], batch_size=32, epochs=2, callbacks=[gate], verbose=2)

print("after the last fit")
Path("history.json").write_text(json.dumps([first.history, second.history]))
np.savez("state.npz", *[variable.numpy() for variable in model.weights + model.optimizer.variables])
