"""`elastrain.fit`: the same training with no cluster, as in a notebook."""

import contextlib
import random
import warnings
from typing import Any

import keras

from elastrain.errors import InvalidInputError
from elastrain.training import fit_seeds, internals
from elastrain.training.fit_call import FitCall, NotElastic
from elastrain.training.fit_loop import FitLoop
from elastrain.training.preparation import prepare
from elastrain.training.team import Team


def fit(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logical_workers: int, exact: bool) -> Any:
    if not isinstance(logical_workers, int) or logical_workers < 1:
        raise InvalidInputError(f"logical_workers: {logical_workers!r} is not a whole number of 1 or more.")
    if internals.global_seed() is None:  # deterministic kernels refuse to draw without one
        fit_seeds.reseed_after_fit(random.getrandbits(62))
    call = FitCall(model, args, kwargs)
    with internals.deterministic_kernels() if exact else contextlib.nullcontext():
        try:
            prepared = prepare(call, logical_workers, exact)
        except NotElastic as why:
            warnings.warn(f"This fit call is plain Keras, because {why}.", stacklevel=3)
        else:
            if prepared.single_worker_reason:
                warnings.warn(prepared.single_worker_reason, stacklevel=3)
            seed = fit_seeds.seed_of_fit()
            fit_seeds.seed_step_generator(seed)
            loop = FitLoop(
                prepared,
                lambda why: warnings.warn(
                    f"This fit call goes on as plain Keras, because {why}.", stacklevel=1
                ),
            )
            loop.begin()
            history = loop.run(Team(prepared, seed), after_step=lambda: None)
            fit_seeds.reseed_after_fit(seed)
            return history
    return call.hand_to(keras.Model.fit)
