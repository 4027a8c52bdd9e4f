"""An ordinary Keras script. Nothing in it knows about Elastrain."""

import argparse
import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers


def load_digits() -> Any:
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    x, x_test, y, y_test = model_selection.train_test_split(digits.images / 16, digits.target, test_size=0.2)
    return (x, y), (x_test, y_test)


def load_fashion_mnist(folder: Path | None) -> Any:
    def read(name: str, header_bytes: int) -> Any:
        return np.frombuffer(
            gzip.decompress(Path(folder or "", name).read_bytes()), np.uint8, offset=header_bytes
        )

    if folder is None:
        splits = keras.datasets.fashion_mnist.load_data()
    else:
        splits = [
            (
                read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
                read(f"{split}-labels-idx1-ubyte.gz", 8),
            )
            for split in ("train", "t10k")
        ]
    return [(images.astype("float32") / 255, labels) for images, labels in splits]


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--fashion-mnist", action="store_true")
parser.add_argument("--data", type=Path)
args = parser.parse_args()

(x, y), (x_test, y_test) = load_fashion_mnist(args.data) if args.fashion_mnist else load_digits()

model = keras.Sequential(
    [
        keras.Input(x.shape[1:]),
        layers.Reshape((*x.shape[1:], 1)),
        layers.Conv2D(16, 3, padding="same"),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Conv2D(32, 3, padding="same", strides=2 if args.fashion_mnist else 1),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(64, activation="relu"),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=128, epochs=args.epochs, verbose=2)

print("Test accuracy:", model.evaluate(x_test, y_test, verbose=0)[1])
model.save("model.keras")
