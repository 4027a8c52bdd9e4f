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


def resnet() -> keras.Model:
    """ResNet-20, as for CIFAR, on smaller images."""
    images = keras.Input((8, 8, 1))
    x = layers.Conv2D(16, 3, padding="same")(layers.UpSampling2D()(images))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = 1 if width == x.shape[-1] else 2
        y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, stride, "same")(x)))
        y = layers.BatchNormalization()(layers.Conv2D(width, 3, 1, "same")(y))
        x = layers.ReLU()(y + (x if stride == 1 else layers.Conv2D(width, 1, stride)(x)))
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def transformer() -> keras.Model:
    images = keras.Input((8, 8, 1))
    x = layers.Dense(128)(layers.Reshape((32, 2))(images))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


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
    return {each.__name__: each for each in (cnn, deep_cnn, resnet, transformer, embedding)}[name]()


def data(steps_in_epoch: int = 200) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    rows = BATCH * steps_in_epoch
    return rng.normal(size=(rows, 8, 8, 1)).astype("float32"), rng.integers(10, size=rows)
