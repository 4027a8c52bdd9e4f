"""The inputs of the data benchmarks."""

import time

import numpy as np
import tensorflow as tf

BATCH = 32
SHAPE = (32, 32, 3)


def jpegs(folder: str, mixup: bool = False, batch: int = BATCH) -> tf.data.Dataset:
    """Decodes, crops, flips and recolours. A map after the batch keeps its rows from being made apart."""

    def load(path: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.image.random_crop(tf.io.decode_jpeg(tf.io.read_file(path), 3), (160, 160, 3))
        image = tf.image.resize(tf.image.random_flip_left_right(image), SHAPE[:2], antialias=True) / 255
        label = tf.strings.to_number(tf.strings.split(path, "/")[-2], tf.int32)
        return tf.image.random_hue(tf.image.random_brightness(image, 0.1), 0.2), label

    def mix(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return images + tf.random.uniform((), 0, 0.2) * (images[::-1] - images), labels

    batches = (
        tf.data.Dataset.list_files(f"{folder}/*/*.jpg").repeat().map(load, tf.data.AUTOTUNE).batch(batch)
    )
    return (batches.map(mix) if mixup else batches).prefetch(tf.data.AUTOTUNE)


def delayed(seconds: float, parallel_reads: int) -> tf.data.Dataset:
    """Stands in for slow storage: reading an element is a sleep."""

    def read(row: np.int64) -> np.ndarray:
        time.sleep(seconds)
        return np.full(SHAPE, row % 10, "float32")

    def load(row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.ensure_shape(tf.numpy_function(read, [row], tf.float32), SHAPE), row % 10

    rows = tf.data.Dataset.range(10**6).map(load, parallel_reads)
    return rows.batch(BATCH).prefetch(tf.data.AUTOTUNE)
