"""What TensorFlow's allocator has needed, from which `gpu_memory: auto` learns."""

import os

import tensorflow as tf


def peak_bytes() -> int:
    """0 in a worker without a cap: nobody asks, and on a CPU only the capped allocator counts."""
    if "ELASTRAIN_MEMORY_CAP_BYTES" not in os.environ:
        return 0
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")[:1]
    try:
        return max(int(tf.config.experimental.get_memory_info(device.name)["peak"]) for device in devices)
    except ValueError:  # the script chose an allocator that keeps no figures
        return 0
