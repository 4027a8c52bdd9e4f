import os
import time
from pathlib import Path

import keras


class Gate(keras.callbacks.Callback):
    """Waits at the end of a step until the test allows the next one. Its count is callback state."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        while "GATE" in os.environ and self.steps >= int(Path(os.environ["GATE"]).read_text()):
            time.sleep(0.01)
