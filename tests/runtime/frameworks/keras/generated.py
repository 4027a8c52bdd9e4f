"""Small models, losses and inputs from a seed. Small terms, summed terms and coupled rows are among them."""

import random
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def _pairs(h):
    similarity = ops.matmul(h, ops.transpose(h))
    return ops.mean(ops.logsumexp(similarity, axis=1) - ops.sum(h * h, axis=1))


def _masked_ratio(h):
    mask = ops.cast(ops.stop_gradient(h) > 0, h.dtype)
    return ops.sum(mask * h * h) / ops.cast(ops.size(h), h.dtype)


# Each maps a layer's rows to a term of the loss.
SEPARABLE_TERMS = {
    "mean": lambda h: ops.mean(h * h),
    "sum": lambda h: ops.sum(ops.abs(h)),
    "one value a row": lambda h: ops.sum(h * h, axis=1),
    "sum over a fixed size": lambda h: ops.sum(h * h) / 8,
    "sum over the rows": lambda h: ops.sum(h * h) / ops.cast(ops.shape(h)[0], h.dtype),
    "mean of sums": lambda h: ops.mean(ops.sum(ops.exp(h), axis=0)),
    "masked": _masked_ratio,
    "l2": tf.nn.l2_loss,
}
COUPLING_TERMS = {
    "pairs": _pairs,
    "variance": lambda h: ops.mean(ops.var(h, axis=0)),
    "square of a mean": lambda h: ops.sum(ops.mean(h, axis=0) ** 2),
    "norm": lambda h: ops.sqrt(ops.sum(h * h)),
    "maximum": ops.max,
    "neighbours": lambda h: ops.mean(h * ops.roll(h, 1, axis=0)),
    "first row": lambda h: ops.sum(h[:1] ** 2),
    "running sum": lambda h: ops.mean(ops.cumsum(h, axis=0) ** 2),
    "softmax over rows": lambda h: ops.mean(ops.softmax(h, axis=0) * h),
    "learned ratio": lambda h: ops.sum(h * h) / ops.sum(ops.sigmoid(h)),
}


class SideHead(layers.Layer):
    """Only its term trains its weights, so a wrong term shows however small it is."""

    def __init__(self, term, weight):
        super().__init__()
        self.term, self.weight, self.dense = term, weight, layers.Dense(3, "tanh")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, inputs):
        self.add_loss(self.weight * self.term(self.dense(inputs)))
        return inputs


def ratio_by_hand(y, predicted):
    mask = ops.cast(y > -0.5, "float32")
    return ops.sum(mask * (y - predicted) ** 2) / ops.maximum(ops.sum(mask), 1.0)


class ByTheGuide(keras.Model):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=predicted, sample_weight=weights)
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, predicted]))
        return {metric.name: metric.result() for metric in self.metrics}


class Generated(NamedTuple):
    model: keras.Model
    arguments: dict
    couples_rows: bool
    description: str


def generate(seed):
    choose, rng, picked = random.Random(seed), np.random.default_rng(seed), []

    def pick(options):
        picked.append(name := choose.choice(sorted(options)))
        return options[name]

    keras.utils.set_random_seed(seed)
    rows = choose.choice([16, 19, 25])
    inputs, h, x = pick({"table": _table, "image": _image, "tokens": _tokens, "series": _series})(
        rng, rows, pick
    )
    h = pick({"dense": layers.Dense(5, "tanh"), "layer norm": layers.LayerNormalization(), "gelu": ops.gelu})(
        h
    )
    couples_rows = choose.random() < 0.3
    for terms in [SEPARABLE_TERMS] * choose.randrange(3) + [COUPLING_TERMS] * couples_rows:
        h = SideHead(pick(terms), choose.choice([1e-4, 2e-3, 0.1]))(h)

    units, loss, y = pick(
        {
            "mse": (1, "mse", rng.normal(size=(rows, 1))),
            "summed huber": (2, keras.losses.Huber(reduction="sum"), rng.normal(size=(rows, 2))),
            "ratio by hand": (2, ratio_by_hand, rng.normal(size=(rows, 2))),
            "classes": (3, keras.losses.SparseCategoricalCrossentropy(True), rng.integers(3, size=rows)),
            "ignored class": (
                3,
                keras.losses.SparseCategoricalCrossentropy(True, 0),
                rng.integers(3, size=rows),
            ),
            "weighted mean": (1, keras.losses.LogCosh("mean_with_sample_weight"), rng.normal(size=(rows, 1))),
        }
    )
    y, is_regression = y.astype("float32"), units < 3
    output = layers.Dense(units, kernel_regularizer=pick({"l2": "l2", "unregularized": None}), name="a")(h)
    weights = [rng.uniform(0.2, 2, rows).astype("float32")] * (
        loss is not ratio_by_hand and choose.random() < 0.4
    )
    metrics = ["mae" if is_regression else "sparse_categorical_accuracy"]
    kind = pick(
        {"plain": "plain", "two outputs": "two", "own train_step": "own" if is_regression else "plain"}
    )
    if kind == "two":
        model = keras.Model(inputs, [output, layers.Dense(1, name="b")(h)])
        loss, y, metrics, weights = (
            [loss, "mae"],
            (y, rng.normal(size=(rows, 1)).astype("float32")),
            [metrics, []],
            [],
        )
    else:
        model = (ByTheGuide if kind == "own" else keras.Model)(inputs, output)
    # Adam's usual epsilon would blow rounding noise up to whole steps, where a gradient is truly zero.
    optimizer = pick(
        {
            "sgd": keras.optimizers.SGD(0.02, momentum=0.9),
            "adam": keras.optimizers.Adam(0.01, epsilon=1e-4),
            "clipped": keras.optimizers.AdamW(0.01, epsilon=1e-4, global_clipnorm=0.5),
        }
    )
    model.compile(optimizer, loss, metrics=metrics)

    dataset = tf.data.Dataset.from_tensor_slices((x, y, *weights))
    arguments = pick(
        {
            "arrays": {"x": x, "y": y, "sample_weight": next(iter(weights), None), "batch_size": 8},
            "dataset": {"x": dataset.batch(8)},
            "full batches": {"x": dataset.shuffle(9, seed=1).batch(7, drop_remainder=True)},
            "validated": {"x": dataset.batch(6), "validation_data": dataset.take(9).batch(4)},
        }
    )
    return Generated(
        model, arguments | {"epochs": 2, "shuffle": False, "verbose": 0}, couples_rows, ", ".join(picked)
    )


def _table(rng, rows, pick):
    return (
        (inputs := keras.Input((4,))),
        layers.Dense(6, "elu")(inputs),
        rng.normal(size=(rows, 4)).astype("f"),
    )


def _image(rng, rows, pick):
    inputs = keras.Input((6, 6, 2))
    pool = pick({"max pooling": layers.MaxPooling2D(), "group norm": layers.GroupNormalization(3)})
    return (
        inputs,
        layers.Flatten()(pool(layers.Conv2D(3, 3)(inputs))),
        rng.normal(size=(rows, 6, 6, 2)).astype("f"),
    )


def _tokens(rng, rows, pick):
    inputs, x = keras.Input((5,), dtype="int32"), rng.integers(1, 12, (rows, 5)).astype("int32")
    x[8:][np.arange(5) >= rng.integers(1, 6, (rows - 8, 1))] = 0  # the first batch has no padding
    embedded = layers.Embedding(12, 4, mask_zero=True)(inputs)
    if pick({"attention": True, "bag of words": False}):
        embedded = layers.MultiHeadAttention(2, 2)(embedded, embedded)
    return inputs, layers.GlobalAveragePooling1D()(embedded), x


def _series(rng, rows, pick):
    inputs = keras.Input((3, 2))
    layer = pick(
        {"rnn": layers.SimpleRNN(4), "unrolled gru": layers.GRU(3, unroll=True), "flat": layers.Flatten()}
    )
    return inputs, layer(inputs), rng.normal(size=(rows, 3, 2)).astype("f")
