"""The models and the data of the training benchmarks."""

import keras
import numpy as np
from keras import layers

BATCH = 256


def cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(32, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Conv2D(64, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(64, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )


def dense(width: int) -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for _ in range(3)]
    return keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten(), *hidden, layers.Dense(10, "softmax")])


def build(name: str) -> keras.Model:
    return cnn() if name == "cnn" else dense({"10MB": 1100, "100MB": 3520}[name])


def data(steps_in_epoch: int = 200) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    rows = BATCH * steps_in_epoch
    return rng.normal(size=(rows, 8, 8, 1)).astype("float32"), rng.integers(10, size=rows)
