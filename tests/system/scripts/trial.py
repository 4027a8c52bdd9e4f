"""A trial that trains, if it is its search's first. A later one only reports that it is worse."""

import os
import sys
import time
from pathlib import Path

import elastrain

signals, job = Path(os.environ["SIGNALS"]), int(os.environ["ELASTRAIN_JOB_ID"])
if job == 2:
    while not (signals / "report").exists():
        time.sleep(0.05)
    elastrain.report(error=9)
    time.sleep(600)
elastrain.report(error=1)

import keras  # noqa: E402
import numpy as np  # noqa: E402


def slow_down(batch, logs):
    """Until the test has seen it grow. A worker joins between two steps, so it must not stand still."""
    if not (signals / "hurry").exists():
        time.sleep(0.5)


x, y = np.random.normal(size=(800, 5)), np.random.uniform(size=(800, 1))
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(float(sys.argv[1].removeprefix("--lr="))), "mse")
model.fit(
    x,
    y,
    batch_size=4,
    epochs=int(os.environ["EPOCHS"]),
    validation_data=(x[:8], y[:8]),
    callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=slow_down)],
    verbose=0,
)
