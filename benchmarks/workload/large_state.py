"""large_state.py TIMES_FILE: trains 32 layers, with a state of 1 GB. It notes the time of each commit."""

import sys
import time

import keras
import numpy as np


def note(batch: int, logs: object) -> None:
    with open(sys.argv[1], "a") as file:
        print(time.time(), file=file)


model = keras.Sequential([keras.Input((2000,)), *(keras.layers.Dense(2000) for _ in range(32))])
model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), "mse")
print("state:", 2 * 4 * model.count_params())
x = np.random.normal(size=(400, 2000)).astype("float32")
clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
model.fit(x, x, batch_size=2, epochs=10**6, callbacks=[clock], verbose=0)
