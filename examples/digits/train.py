"""The tutorial's script: plain Keras, on scikit-learn's digits."""

import argparse

import keras
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--batch", type=int, default=64)
args = parser.parse_args()

x, y = load_digits(return_X_y=True)
model = keras.Sequential(
    [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10, activation="softmax")]
)
model.compile(keras.optimizers.Adam(args.lr), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x / 16, y, batch_size=args.batch, epochs=5, validation_split=0.2, verbose=2)
model.save("digits.keras")
