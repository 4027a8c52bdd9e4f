"""Inputs as people write them. Each takes the folder of `write_files`."""

import collections
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
ROWS = 22


def write_files(folder):
    rng = np.random.default_rng(0)
    for row in range(ROWS):
        pixels = rng.integers(256, size=(6 + row % 3, 7, 3), dtype=np.uint8)
        tf.io.write_file(str(folder / f"images/{row % 2}/{row:02}.jpg"), tf.io.encode_jpeg(pixels))
    for shard in range(3):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for row in range(shard, ROWS, 3):
                example = tf.train.Example()
                example.features.feature["row"].int64_list.value.append(row)
                writer.write(example.SerializeToString())
    return folder


def _rows():
    return Dataset.from_tensor_slices(np.arange(ROWS, dtype="float32"))


def _decode(path):
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (4, 4)) / 255


def _parse(record):
    return tf.io.parse_single_example(record, {"row": tf.io.FixedLenFeature((), tf.int64)})["row"]


# Without random maps


def maps_around_a_batch(folder):
    rows = _rows().map(lambda x: x / 3, AUTOTUNE).map(lambda x: (x * 0.7, {"b": x, "a": tf.as_string(x)}))
    return rows.batch(8).map(lambda x, y: (x - tf.reduce_mean(x), y), AUTOTUNE).prefetch(AUTOTUNE)


def listed_files(folder):
    return (
        Dataset.list_files(f"{folder}/images/*/*.jpg", seed=3).map(_decode, 2).batch(8, drop_remainder=True)
    )


def shuffle_after_a_map(folder):
    return _rows().map(tf.sqrt).shuffle(9, seed=2).skip(1).repeat(2).shard(2, 1).take(19).batch(4)


def shuffled_batches(folder):
    return _rows().map(tf.sqrt).batch(4).shuffle(3, seed=2, reshuffle_each_iteration=False)


def interleaved_records(folder):
    shards = Dataset.list_files(f"{folder}/*.tfrecord", seed=1)
    return shards.interleave(tf.data.TFRecordDataset, 2, 3, num_parallel_calls=2).map(_parse).batch(5)


def records_read_in_parallel(folder):
    records = tf.data.TFRecordDataset(
        Dataset.list_files(f"{folder}/*.tfrecord", seed=1), num_parallel_reads=2
    )
    return records.shuffle(4, seed=4).batch(5).map(lambda batch: tf.map_fn(_parse, batch, tf.int64))


def zipped_and_filtered(folder):
    kept = _rows().shuffle(5, seed=1).map(lambda x: x + 1).filter(lambda x: x % 3 != 0)
    both = Dataset.zip(collections.OrderedDict(z=kept.map(tf.square), a=Dataset.range(99)))
    return both.enumerate().batch(4)


def cached_after_a_shuffle(folder):
    return _rows().shuffle(ROWS, seed=7).map(tf.sqrt).cache().map(tf.exp).batch(8)


def padded_text(folder):
    texts = Dataset.from_tensor_slices(
        [" ".join("abc"[: 1 + row % 3] * (1 + row % 4)) for row in range(ROWS)]
    )
    lookup = layers.StringLookup(vocabulary=list("abc"))
    return texts.map(tf.strings.split).map(lambda words: (words, lookup(words))).padded_batch(4)


def python_functions(folder):
    def load(x):
        tripled = tf.numpy_function(lambda value: np.float32(value * 3), [x], tf.float32)
        return tf.ensure_shape(tf.py_function(lambda value: value + 1, [tripled], tf.float32), ())

    return _rows().map(load, 2).batch(8)


def mixed_sources(folder):
    rows = _rows().shuffle(5, seed=1).concatenate(_rows()).batch(3).unbatch()
    return Dataset.sample_from_datasets([rows, _rows()], seed=2).map(tf.sqrt).batch(16)


def closures_of_a_loop(folder):
    rows = _rows()
    for addend in (1.0, 10.0):
        rows = rows.map(lambda x: x + addend)  # noqa: B023
    return rows.batch(8)


def images_from_a_directory(folder):
    return keras.utils.image_dataset_from_directory(
        folder / "images", label_mode="categorical", image_size=(4, 4), batch_size=8, seed=1, verbose=False
    )


def two_streams_of_batches_mixed(folder):
    first, second = (_rows().shuffle(ROWS, seed=seed).map(tf.sqrt).batch(8) for seed in (1, 2))
    return Dataset.zip(first, second).map(lambda one, other: one * 0.3 + other * 0.7)


def ragged_on_the_way(folder):
    rows = Dataset.from_tensor_slices(
        tf.ragged.constant([[[1] * (row % 3)] for row in range(ROWS)], ragged_rank=2)
    )
    return rows.shuffle(4, seed=1).map(lambda row: row * 2).ragged_batch(8).map(lambda rows: rows.to_tensor())


def time_series(folder):
    series = np.arange(30.0)
    return keras.utils.timeseries_dataset_from_array(series, series, 4, batch_size=8, shuffle=True, seed=1)


def buckets_after_a_shuffle(folder):
    return Dataset.range(9).shuffle(9).map(tf.range).bucket_by_sequence_length(tf.size, [4], [2, 2])


def no_map(folder):
    return _rows().shuffle(ROWS, seed=1).batch(8)


# With random maps. Each row has its number, and what was drawn for it.


def _drawing(draw, parallel=None):
    return _rows().shuffle(ROWS).map(lambda x: (x, draw()), parallel).batch(8)


def tensorflow_draws(folder):
    def draw():
        numbers = [
            tf.random.uniform([1]),
            tf.random.normal([1]),
            tf.random.truncated_normal([1]),
            tf.random.gamma([1], 2.0),
            tf.random.poisson([1], 1e6),
            tf.random.uniform([1], 0, 2**24, tf.int32),
            tf.random.shuffle(tf.range(50_000))[:1],
            tf.random.categorical(tf.zeros([1, 50_000]), 1)[0],
            tf.image.sample_distorted_bounding_box([10**5, 10**4, 3], [[[0.0, 0.0, 1.0, 1.0]]])[1][:1],
        ]
        return tf.concat([tf.cast(each, tf.float32) for each in numbers], 0)

    return _drawing(draw, AUTOTUNE)


def draws_in_traced_functions_branches_and_loops(folder):
    @tf.function
    def helper():
        return tf.random.uniform([1])

    @tf.function
    def draw():
        drawn = helper() if tf.random.uniform(()) < 0.5 else -tf.random.uniform([1])
        for _ in tf.range(2):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(drawn, tf.TensorShape([None]))])
            drawn = tf.concat([drawn, helper()], 0)
        return tf.reshape(tf.concat([drawn, helper(), helper()], 0), [5])

    return _drawing(draw)


def keras_layers_and_generators(folder):
    noise, generator = layers.GaussianNoise(1.0), tf.random.Generator.from_seed(1)

    def draw():
        twice = [noise(tf.zeros([1]), training=True) for _ in range(2)]
        return tf.concat([*twice, keras.random.uniform([1]), generator.normal([1])], 0)

    return _drawing(draw).map(
        lambda x, drawn: (x, tf.concat([drawn, noise(0 * x[:, None], training=True)], 1))
    )


def draws_in_two_maps(folder):
    rows = _rows().map(lambda x: (x, tf.random.uniform(())))
    return rows.map(lambda x, first: (x, tf.stack([first, tf.random.uniform(())]))).shuffle(ROWS).batch(8)


def draws_in_python(folder):
    own = np.random.default_rng(3)

    def draw():
        return np.array([np.random.normal(), random.random(), own.normal()])

    return _drawing(lambda: tf.ensure_shape(tf.numpy_function(draw, [], tf.float64), [3]), 2)


class Augmenting(keras.utils.PyDataset):
    def __init__(self, folder=None):
        super().__init__(workers=2)
        self.rows, self.rng = np.arange(ROWS, dtype="float32"), np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.rows[4 * index : 4 * index + 4]
        return rows, np.stack([np.random.normal(size=len(rows)), self.rng.normal(size=len(rows))], 1)

    def on_epoch_end(self):
        np.random.shuffle(self.rows)


def grain_dataset(folder):
    import grain

    rows = (
        grain.MapDataset.range(ROWS).shuffle(1).map(lambda row: (np.float32(row), np.random.normal(size=2)))
    )
    return rows.to_iter_dataset().batch(8)


def image_and_mask_seeded_alike(folder):
    first, second = (layers.RandomRotation(0.5, seed=42) for _ in range(2))
    images = Dataset.from_tensors(tf.reshape(tf.range(16.0), (4, 4, 1))).repeat(8)

    def brighter(image):
        return tf.image.random_brightness(image, 9, seed=7)

    pairs = Dataset.zip(images.map(brighter), images.map(brighter))
    return pairs.map(lambda image, mask: (first(image), second(mask))).batch(8)


# What cannot be cut


def from_a_generator(folder):
    return Dataset.from_generator(lambda: range(9), output_signature=tf.TensorSpec((), tf.int32)).batch(4)


def draws_before_a_cache(folder):
    return _rows().map(lambda x: x + tf.random.normal(())).cache().batch(4)


def cache_in_a_file(folder):
    return _rows().cache(f"{folder}/cache").batch(4)


def map_with_a_variable(folder):
    strength = tf.Variable(1.0, name="strength")
    return _rows().map(lambda x: x * strength).batch(4)


def python_that_counts(folder):
    numbers = iter(range(999))
    return _rows().map(lambda x: tf.numpy_function(lambda: np.int64(next(numbers)), [], tf.int64)).batch(4)


def map_with_a_mutable_table(folder):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    return Dataset.range(9).map(table.lookup).batch(4)


def split_of_a_shuffled_cache(folder):
    return _rows().shuffle(ROWS, seed=3).cache().take(16).batch(4)


def fixed_shuffle_without_a_seed(folder):
    tf.random.set_seed(None)
    rows = _rows().shuffle(ROWS, reshuffle_each_iteration=False)
    tf.random.set_seed(1)
    return rows.take(16).batch(4)
