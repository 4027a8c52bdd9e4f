"""Plain Keras on one input after another. It appends the time of each commit to a file.

The benchmark steers it by files in CONTROL: `next` holds the number of the fit call that should be running,
and `hold` a step at which to wait.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("times", type=Path)
parser.add_argument("control", type=Path)
parser.add_argument(
    "inputs", nargs="+", choices=["jpegs", "mixup", "delayed", "autotuned", "cached", "arrays"]
)
parser.add_argument("--images")
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--delay", type=float)
parser.add_argument("--device-seconds", type=float, default=0, help="a sleep in each step, in place of a GPU")
parser.add_argument("--pin", action="store_true", help="this process to one core")
args = parser.parse_args()

if args.pin:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[0]])
sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "scipy", "sklearn"]))  # Keras would import them

import data_pipelines  # noqa: E402
import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402


def setting(name: str, default: float) -> float:
    with contextlib.suppress(OSError, ValueError):
        return int((args.control / name).read_text())
    return default


class Clock(keras.callbacks.Callback):
    def __init__(self, fit_number: int) -> None:
        super().__init__()
        self.fit_number = fit_number

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        time.sleep(args.device_seconds)
        with args.times.open("a") as file:
            print(time.time(), file=file)
        while batch + 1 == setting("hold", 0):
            time.sleep(0.01)
        self.model.stop_training = setting("next", 0) > self.fit_number


def input_of(name: str) -> dict[str, object]:
    if name == "arrays":
        return {
            "x": np.zeros((3200, *data_pipelines.SHAPE), "float32"),
            "y": np.zeros(3200),
            "epochs": 10**6,
            "batch_size": args.batch,
        }
    if name in ("jpegs", "mixup"):
        dataset = data_pipelines.jpegs(args.images, name == "mixup", args.batch)
    elif name == "cached":
        dataset = tf.data.Dataset.from_tensors(next(iter(data_pipelines.delayed(0, 1)))).repeat()
    else:
        dataset = data_pipelines.delayed(args.delay, tf.data.AUTOTUNE if name == "autotuned" else 1)
    return {"x": dataset, "steps_per_epoch": 30_000}


layers = [keras.layers.Conv2D(8, 3, 2, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input(data_pipelines.SHAPE), *layers])
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
for fit_number, name in enumerate(args.inputs):
    model.fit(**input_of(name), callbacks=[Clock(fit_number)], shuffle=False, verbose=0)
