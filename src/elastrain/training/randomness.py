"""Makes TensorFlow's stateful random ops draw from a variable, which can be keyed, copied and saved."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from elastrain.training.internals import gen_random_ops, gen_stateless_random_ops_v2, replaced

# Stateful ops that `through_generator` does not cover, or that were traced before it could.
STATEFUL_RANDOM_OPS = {
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle",
    "ParameterizedTruncatedNormal", "Multinomial", "RandomGamma", "RandomPoisson", "RandomPoissonV2",
    "SampleDistortedBoundingBoxV2", "UniformCandidateSampler", "LogUniformCandidateSampler",
    "FixedUnigramCandidateSampler", "LearnedUnigramCandidateSampler",
}  # fmt: skip


@functools.cache
def generator() -> Any:
    with tf.init_scope():
        return keras.random.SeedGenerator(0, name="elastrain")


def _draws() -> dict[str, Callable[..., Any]]:
    def shaped(stateless: Callable[..., Any]) -> Callable[..., Any]:
        return lambda key, shape, dtype, **_: stateless(shape, key, dtype=dtype)

    return {
        "random_uniform": shaped(tf.random.stateless_uniform),
        "random_standard_normal": shaped(tf.random.stateless_normal),
        "truncated_normal": shaped(tf.random.stateless_truncated_normal),
        "random_uniform_int": lambda key, shape, minval, maxval, **_: tf.random.stateless_uniform(
            shape, key, minval, maxval, dtype=minval.dtype
        ),
        "random_shuffle": lambda key, value, **_: tf.random.experimental.stateless_shuffle(value, key),
        "multinomial": lambda key, logits, num_samples, output_dtype=tf.int64, **_: (
            tf.random.stateless_categorical(logits, num_samples, key, dtype=output_dtype)
        ),
    }


@contextlib.contextmanager
def through_generator() -> Iterator[None]:
    def draw_with(draw: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():  # not part of the step: a variable's initializer, say
            return original(*args, **kwargs)
        return draw(tf.convert_to_tensor(generator().next()), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name, draw in _draws().items():
            stack.enter_context(replaced(gen_random_ops, name, functools.partial(draw_with, draw)))
        yield


@contextlib.contextmanager
def held_constant() -> Iterator[None]:
    """Every draw is the same number, so a row's result does not depend on its place in the batch."""

    def filled(value: float, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return tf.ones_like(original(*args, **kwargs)) * value

    def lowest(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return tf.zeros_like(original(*args, **kwargs)) + kwargs["minval"]

    constants = {
        "stateless_random_uniform_v2": functools.partial(filled, 0.96875),  # so that dropout keeps everything
        "stateless_random_normal_v2": functools.partial(filled, 0.5),
        "stateless_truncated_normal_v2": functools.partial(filled, 0.5),
        "stateless_random_uniform_int_v2": functools.partial(lowest),
    }
    with contextlib.ExitStack() as stack:
        for name, constant in constants.items():
            stack.enter_context(replaced(gen_stateless_random_ops_v2, name, constant))
        yield
