"""chaos.py STEP_FILE STOP_FILE: trains slowly until the second file exists, and then to the step in it."""

import os
import sys
import time
from pathlib import Path

import keras
import numpy as np

step_file, stop_file = map(Path, sys.argv[1:])


class UntilTold(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        step = int(self.model.optimizer.iterations)
        if stop_file.exists():
            self.model.stop_training = step >= int(stop_file.read_text() or 0)
            return
        print(f"{step:<1000}")  # so that the log soon needs another block of its disk
        with step_file.open("a") as file:
            print(os.getpid(), step, file=file)
        time.sleep(0.2)


x, y = np.random.normal(size=(512, 5)), np.random.uniform(size=(512, 1))
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=8, epochs=10**6, callbacks=[UntilTold()], verbose=2)
