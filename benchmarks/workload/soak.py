"""soak.py TIMES_FILE STOP_FILE: trains until the step that the second file names, once it exists."""

import sys
import time
from pathlib import Path

import keras
import models

times_file, stop_file = map(Path, sys.argv[1:])


class UntilTold(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        with times_file.open("a") as file:
            print(time.time(), file=file)
        if stop_file.exists():
            self.model.stop_training = int(self.model.optimizer.iterations) >= int(
                stop_file.read_text() or 10**9
            )
        else:
            time.sleep(0.03)  # keeps the undisturbed run short


model = models.cnn()
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [UntilTold(), keras.callbacks.ReduceLROnPlateau(factor=0.99, patience=2)]
model.fit(*models.data(2), batch_size=18, epochs=10**6, validation_split=0.1, callbacks=callbacks, verbose=0)
