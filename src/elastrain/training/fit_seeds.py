"""Each call to `fit` has a seed, and leaves the global generators in a state that depends on nothing else."""

import keras

from elastrain.training import internals, randomness
from elastrain.training.seeds import derive


def seed_of_fit() -> int:
    """From TensorFlow's global seed: the job's, the script's own, or what the last call left."""
    return derive(internals.global_seed(), "fit")


def seed_step_generator(seed: int) -> None:
    randomness.generator().state.assign([derive(seed, "draws") % 2**31, 0])


def reseed_after_fit(seed: int) -> None:
    """A worker that replays the call draws nothing in it, so it would otherwise fall out of step."""
    keras.utils.set_random_seed(derive(seed, "after") % 2**31)
