"""Empties a folder on a shared disk, saves each epoch there, trains five folds, and then idles."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import quick_start  # noqa: F401

# isort: split
import keras
import numpy as np
import tensorflow as tf
from gate import Gate

shared = Path(sys.argv[1])
with (shared / "starts.txt").open("a") as starts:
    starts.write("start\n")
shutil.rmtree(shared / "out", ignore_errors=True)
os.makedirs(shared / "out")


def on_sigterm(number, frame):
    print(f"the handler ran after step {gate.steps}")
    sys.exit(3)


def note(epoch, logs):
    with tf.io.gfile.GFile(f"{shared}/out/{fold}-{epoch}.txt", "w") as file:
        file.write("noted")
    with (shared / "everyones.txt").open("a") as file:
        file.write("ours\n")


signal.signal(signal.SIGTERM, on_sigterm)
gate, x = Gate(), np.random.normal(size=(16, 3))
for fold in range(5):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2 + fold), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    saver = keras.callbacks.ModelCheckpoint(
        f"{shared}/out/{fold}-{{epoch}}.weights.h5", save_weights_only=True
    )
    noter = keras.callbacks.LambdaCallback(on_epoch_end=note)
    model.fit(x, x, batch_size=8, epochs=2, callbacks=[gate, saver, noter], verbose=0)
np.savez("final.npz", *model.get_weights())
while (shared / "idle").exists():
    time.sleep(0.05)
