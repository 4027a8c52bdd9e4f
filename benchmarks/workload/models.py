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


def deep_cnn() -> keras.Model:
    """Much arithmetic on few weights."""
    convolutions = [layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(4)]
    pooled = layers.GlobalAveragePooling2D()
    return keras.Sequential([keras.Input((8, 8, 1)), *convolutions, pooled, layers.Dense(10, "softmax")])


def embedding(words: int = 400_000) -> keras.Model:
    """A table of 100 MB, of which a batch touches at most 4%."""
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Flatten(),
            layers.Lambda(lambda x: keras.ops.cast(x * 1e6, "int32") % words),
            layers.Embedding(words, 64),
            layers.GlobalAveragePooling1D(),
            layers.Dense(10, "softmax"),
        ]
    )


def dense(width: int) -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for _ in range(3)]
    return keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten(), *hidden, layers.Dense(10, "softmax")])


def build(name: str) -> keras.Model:
    if name.endswith("MB"):
        return dense({"10MB": 1100, "100MB": 3520}[name])
    return {"cnn": cnn, "deep_cnn": deep_cnn, "embedding": embedding}[name]()


def data(steps_in_epoch: int = 200) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    rows = BATCH * steps_in_epoch
    return rng.normal(size=(rows, 8, 8, 1)).astype("float32"), rng.integers(10, size=rows)
