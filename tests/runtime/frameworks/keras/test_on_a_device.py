"""The path of a GPU, on one of TensorFlow's virtual devices."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import numpy as np, tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
import keras, elastrain
from tensorflow.python.framework.ops import EagerTensor

copied, by_step = [], []
for name in ("_numpy", "__array__"):
    def counting(tensor, *more, stock=getattr(EagerTensor, name), **named):
        copied.append(tensor.shape.num_elements() * tensor.backing_device.endswith("CPU:1"))
        return stock(tensor, *more, **named)
    setattr(EagerTensor, name, counting)

from elastrain_runtime.frameworks.keras import tensors
array_of = tensors.array_of.__code__
def watch(frame, event, argument):  # NumPy reads a tensor's memory without a call that could be wrapped
    if event == "call" and frame.f_code is array_of:
        tensor = frame.f_locals["tensor"]
        copied.append(tensor.shape.num_elements() * tensor.backing_device.endswith("CPU:1"))

def train(device):
    keras.utils.set_random_seed(0)
    x, y = np.random.rand(256, 100).astype("float32"), np.random.rand(256, 1).astype("float32")
    note = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: by_step.append(sum(copied)))
    with tf.device(device):
        model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(300), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        elastrain.fit(model, x, y, batch_size=32, callbacks=[note], verbose=0, logical_workers=4)
    return model

on_the_host = train("CPU:0").get_weights()
sys.setprofile(watch)
model = train("CPU:1")
sys.setprofile(None)
assert model.weights[0].value.device.endswith("CPU:1")
before = sum(copied)
is_equal = all(np.array_equal(a, b) for a, b in zip(on_the_host, model.get_weights()))
print(json.dumps({"equal": is_equal, "by step": np.diff(by_step[-5:]).tolist(),
                  "seen": sum(copied) - before}))
"""


def test_no_gradient_or_weight_is_copied_to_the_host_and_the_bits_are_the_hosts():
    found = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert found["equal"]
    assert found["seen"] >= 30_000, "a copy of the weights is counted"
    assert max(found["by step"]) < 300
