"""A small network on the digits, in NumPy. An epoch is padded to 0.3 s, as if on a device."""

import argparse
import os
import time

import numpy as np

import elastrain

parser = argparse.ArgumentParser()
for flag, kind in {"lr": float, "decay": float, "width": int, "act": str}.items():
    parser.add_argument(f"--{flag}", type=kind)
given = parser.parse_args()

random, data = np.random.default_rng(int(os.environ["ELASTRAIN_SEED"])), np.load("digits.npz")
x, y, val_x, val_y = data["x"][:1400], data["y"][:1400], data["x"][1400:], data["y"][1400:]
first, second = random.normal(0, 0.15, (64, given.width)), random.normal(0, 0.1, (given.width, 10))


def forward(rows):
    hidden = np.maximum(rows @ first, 0) if given.act == "relu" else np.tanh(rows @ first)
    scores = hidden @ second
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return hidden, odds / odds.sum(1, keepdims=True)


for epoch in range(1, 51):
    began = time.monotonic()
    for batch in random.permutation(len(x)).reshape(-1, 50):
        hidden, error = forward(x[batch])
        error[np.arange(50), y[batch]] -= 1
        back = error @ second.T * (hidden > 0 if given.act == "relu" else 1 - hidden**2)
        second -= given.lr * (hidden.T @ error / 50 + given.decay * second)
        first -= given.lr * (x[batch].T @ back / 50 + given.decay * first)
    time.sleep(max(0.3 - (time.monotonic() - began), 0))
    odds = forward(val_x)[1]
    loss = -np.log(odds[np.arange(len(val_y)), val_y] + 1e-12).mean()
    elastrain.report(step=epoch, val_loss=loss, val_accuracy=(odds.argmax(1) == val_y).mean())
