"""train.py MODEL TIMES_FILE [STEPS]: plain Keras. It appends the time of each commit to the file.

It sleeps for SECONDS_BEFORE_FIT and SECONDS_AFTER_FIT, if those variables are set.
"""

import os
import sys
import time

import keras
import models

name, times_file = sys.argv[1:3]
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 10**8


class Clock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.steps = 0

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.steps += 1
        with open(times_file, "a") as file:
            print(time.time(), file=file)
        self.model.stop_training = self.steps >= steps


model = models.build(name)
model.compile("adam", "sparse_categorical_crossentropy")
time.sleep(float(os.getenv("SECONDS_BEFORE_FIT", "0")))
model.fit(*models.data(), batch_size=models.BATCH, epochs=10**6, callbacks=[Clock()], verbose=0)
time.sleep(float(os.getenv("SECONDS_AFTER_FIT", "0")))
