import json
from collections import deque
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def carry(before, after):
    """As a checkpoint does, from a worker in /old to one in /new."""
    from elastrain.training import plain_values
    from elastrain.training.callback_state import CallbackState

    blobs = {}

    def keep(content):
        blobs[str(len(blobs))] = content
        return str(len(blobs) - 1)

    states = json.dumps(before.capture(lambda value: plain_values.encode(value, keep, "/old")))
    CallbackState([after]).restore(
        json.loads(states), lambda value: plain_values.decode(value, blobs.get, "/new")
    )


def test_plain_attributes_are_kept_and_one_that_cannot_be_is_named(capsys):
    import keras

    from elastrain.training.callback_state import CallbackState

    class Mine(keras.callbacks.Callback):
        def __init__(self, seen):
            super().__init__()
            self.seen, self.rule = seen, lambda: None

    old, scripts_own_list = Mine([]), []
    state, new = CallbackState([old]), Mine(scripts_own_list)
    old.seen += [(1, np.float32(0.5)), {2: {"a"}}]
    old.window, old.best, old.folder = deque([1], 3), float("inf"), Path("/old/output")
    old.weights, old.compare, old.opaque = np.arange(6, dtype="int8").reshape(2, 3), keras.ops.less, object()

    carry(state, new)

    assert scripts_own_list == [(1, 0.5), {2: {"a"}}]
    assert (new.window, new.window.maxlen, new.best, new.folder) == (
        deque([1]),
        3,
        np.inf,
        Path("/new/output"),
    )
    assert (new.weights.tolist(), new.weights.dtype, new.compare) == (
        [[0, 1, 2], [3, 4, 5]],
        "int8",
        keras.ops.less,
    )
    warning = capsys.readouterr().err
    assert "Mine.opaque" in warning
    assert "Mine.rule" not in warning
