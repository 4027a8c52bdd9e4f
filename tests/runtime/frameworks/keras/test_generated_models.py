"""Both oracles on generated models: plain Keras's weights to rounding, and the same bits at any size."""

import contextlib
import os

import numpy as np
import pytest

from tests.runtime.core.kit import Group

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.getenv("MODEL_SEEDS", "0:24").split(":")))


def state_of(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


def train_in_parts(generated, added_workers):
    """The added workers are threads, which get the step as a process would.

    They join after the first step.
    """
    from elastrain_runtime.data.makers import Makers
    from elastrain_runtime.frameworks.keras import program, tf_internals
    from elastrain_runtime.frameworks.keras.fit_call import FitCall
    from elastrain_runtime.frameworks.keras.fit_loop import loop_of
    from elastrain_runtime.frameworks.keras.steps.steps import Sharing

    with Group(program.load) as group, tf_internals.deterministic_kernels():
        call = FitCall(generated.model, (), generated.arguments)
        loop = loop_of(call, Sharing(group.coordinator, 4, False, True), Makers(), 1)

        def after_step():
            if loop.steps.in_parts and len(group.added) < added_workers:
                group.add_and_wait()

        with contextlib.closing(loop.inputs):
            loop.begin()
            loop.run(after_step)
        return loop.steps.why_whole, len(group.coordinator.members)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_model_gets_plain_keras_weights_and_the_same_bits_at_any_size(cases, seed):
    from tests.runtime.frameworks.keras.generated import generate

    plain = generate(seed)
    at_start = state_of(plain.model)
    plain.model.fit(**plain.arguments)
    why_whole, _ = train_in_parts(alone := generate(seed), 0)

    assert bool(why_whole) == plain.couples_rows, f"{plain.description}: {why_whole}"
    # By how far each weight has moved, so that a small term counts as much as a large one.
    for start, ours, own in zip(at_start, alone.model.get_weights(), plain.model.get_weights(), strict=False):
        moved = np.abs(own - start).max()
        np.testing.assert_allclose(ours, own, rtol=0, atol=0.002 * moved + 2e-5, err_msg=plain.description)
    for name, values in plain.model.history.history.items():
        np.testing.assert_allclose(
            alone.model.history.history[name], values, rtol=1e-3, err_msg=plain.description
        )
    if not why_whole:
        assert train_in_parts(grown := generate(seed), 2) == ("", 2)
        assert [each.tobytes() for each in state_of(grown.model)] == [
            e.tobytes() for e in state_of(alone.model)
        ]
        assert grown.model.history.history == alone.model.history.history
