"""`keras_job.py hash`, `keras_job.py cap MIB`, or `keras_job.py cost BATCH MICRO_BATCHES`."""

import itertools
import statistics
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

has_a_gpu = bool(tf.config.list_physical_devices("GPU"))


def small() -> Any:
    stages = [layers.Conv2D(64, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dropout(0.1), layers.Dense(1000, activation="softmax")]
    return keras.Sequential([keras.Input((16, 16, 3)), *stages, *head])


def train(model: Any, batch: int, steps: int, micro_batches: int = 1) -> list[float]:
    rows, ends = batch // micro_batches, []
    data = np.random.rand(rows, *model.input_shape[1:]).astype("float32"), np.random.randint(1000, size=rows)
    optimizer = keras.optimizers.SGD(
        0.01, 0.9, gradient_accumulation_steps=micro_batches if micro_batches > 1 else None
    )
    model.compile(optimizer, "sparse_categorical_crossentropy")
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.monotonic()))
    model.fit(tf.data.Dataset.from_tensors(data).repeat(steps * micro_batches), callbacks=[clock], verbose=0)
    return [after - before for before, after in itertools.pairwise(ends[::micro_batches])]


def main(what: str, *numbers: int) -> None:
    if what == "hash":
        train(small(), 16, 200 if has_a_gpu else 12)
    elif what == "cap":
        print(len([tf.fill([2**18], 1.0) for _ in range(numbers[0] + 64)]))
    else:
        if numbers[1] > 1:
            keras.utils.set_random_seed(1)
            tf.config.experimental.enable_op_determinism()
        model = keras.applications.ResNet50(weights=None) if has_a_gpu else small()
        print("seconds", statistics.median(train(model, numbers[0], 25 if has_a_gpu else 8, numbers[1])[4:]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
