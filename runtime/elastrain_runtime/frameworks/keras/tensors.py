"""Between TensorFlow's tensors and the host's arrays, and the sum of tensors that stay on their device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain_runtime.core.host_memory import ALIGNMENT_BYTES, Array
from elastrain_runtime.core.vectors import Spec
from elastrain_runtime.frameworks.keras import tf_internals

_IN_PLACE_BYTES = 2**16


@functools.cache
def has_a_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def device_of(variables: Sequence[Any]) -> str:
    """Of the largest. Empty for the host itself, whose memory NumPy can use in place."""
    device = max(variables, key=lambda each: each.shape.num_elements()).device if variables else ""
    return "" if device.endswith("CPU:0") else device


def tensors_of(values: Sequence[Any]) -> list[Any]:
    return [_tensor_of(each) if isinstance(each, np.ndarray | np.generic) else each for each in values]


def _tensor_of(array: Any) -> Any:
    is_worth_it = array.nbytes >= _IN_PLACE_BYTES and array.dtype.kind == "f" and not has_a_gpu()
    if is_worth_it and array.flags.carray and not array.ctypes.data % ALIGNMENT_BYTES:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf_internals.constant(array)


def array_of(tensor: Any) -> Array:
    """On a CPU it shares the tensor's memory. From any other device, the host waits for it."""
    is_plain = tensor.dtype not in (tf.bfloat16, tf.string)
    return np.asarray(tensor if is_plain else tensor.numpy(), tensor.dtype.as_numpy_dtype)


class DeviceVectors:
    is_on_a_device, may_overwrite_parts = True, False

    def __init__(self, device: str) -> None:
        self._device = device

    def add(self, one: Sequence[Any], other: Sequence[Any], in_place: bool) -> list[Any]:
        with tf.device(self._device):
            return [tf.raw_ops.AddV2(x=left, y=right) for left, right in zip(one, other, strict=True)]

    def cut(self, vector: Any, start: int, stop: int) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.Slice(input=vector, begin=[start], size=[stop - start])

    def join(self, pieces: Sequence[Any]) -> Any:
        with tf.device(self._device):
            return tf.concat(tensors_of(pieces), 0)

    def to_host(self, values: Sequence[Any]) -> list[Array]:
        return [array_of(each) if tf.is_tensor(each) else each for each in values]

    def from_host(self, array: Array, spec: Spec) -> Any:
        with tf.device(self._device):
            return tf.identity(array)

    def empty(self, spec: Spec) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.Empty(shape=[spec[0]], dtype=spec[1])

    def export(self, vectors: Sequence[Any]) -> list[Any]:
        """Each export waits for the device, which is why a step's sums are one vector there."""
        return list(map(tf.experimental.dlpack.to_dlpack, vectors))
