"""`elastrain.fit`: the same training with no cluster, as in a notebook."""

import contextlib
import random
import warnings
from typing import Any

import keras

from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.errors import NotElastic
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.frameworks.keras import randomness, tf_internals
from elastrain_runtime.frameworks.keras.fit_call import FitCall
from elastrain_runtime.frameworks.keras.fit_loop import loop_of
from elastrain_runtime.frameworks.keras.steps.steps import Sharing


def fit(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logical_workers: int, exact: bool) -> Any:
    if tf_internals.global_seed() is None:  # deterministic kernels refuse to draw without one
        randomness.reseed_after_fit(random.getrandbits(62), is_scripts_own=False)
    call = FitCall(model, args, kwargs)
    sharing = Sharing(
        Coordinator(0.0, exact, lambda: None), logical_workers, False, exact, has_other_workers=False
    )
    with tf_internals.deterministic_kernels() if exact else contextlib.nullcontext():
        try:
            loop = loop_of(call, sharing, Makers(), seed := randomness.begin_fit())
        except NotElastic as why:
            warnings.warn(f"This fit call is plain Keras, because {why}.", stacklevel=3)
        else:
            loop.steps.on_plan = _warn
            with contextlib.closing(loop.inputs):
                loop.begin()
                loop.run(after_step=lambda: None)
            randomness.reseed_after_fit(seed)
            return model.history
    return call.hand_to(keras.Model.fit)


def _warn(workers: int, sentence: str) -> None:
    if sentence:
        warnings.warn(sentence, stacklevel=1)
