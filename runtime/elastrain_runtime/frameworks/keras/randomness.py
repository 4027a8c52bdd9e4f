"""The seed of each call to `fit`, and random ops that draw from a variable, which can be keyed and saved."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.frameworks.keras import tf_internals
from elastrain_runtime.frameworks.keras.tf_internals import gen_random_ops, replaced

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


def begin_fit(seed: int | None = None) -> int:
    """By default from TensorFlow's global seed: the job's, the script's own, or what the last call left."""
    seed = derive(tf_internals.global_seed(), "fit") if seed is None else seed
    generator().state.assign([derive(seed, "draws") % 2**31, 0])
    return seed


def script_is_seeded() -> bool:
    """As opposed to seeded by us."""
    return not hasattr(tf_internals.global_seed(), "is_elastrains")


def reseed_after_fit(seed: int, is_scripts_own: bool | None = None) -> None:
    """A resume that passes over the call draws nothing in it, so it would otherwise fall out of step."""
    is_scripts_own = script_is_seeded() if is_scripts_own is None else is_scripts_own
    number = derive(seed, "after") % 2**31
    keras.utils.set_random_seed(number)
    if not is_scripts_own:
        tf.random.set_seed(_OurSeed(number))


class _OurSeed(int):
    is_elastrains = True
