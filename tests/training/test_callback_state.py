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
        json.loads(states), lambda value, present: plain_values.decode(value, blobs.get, "/new", present)
    )
    return blobs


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


SCRIPT = """
import collections, functools, itertools
import keras, numpy as np

losses, best, counts = [], None, np.zeros(2)
data, settings, rates = np.zeros(10**6), {"folder": run}, itertools.count()

def note(loss):
    global best
    best = loss + data[0] * len(settings) * next(rates)
    losses.append(loss)
    counts[1] += 1

def make():
    calls = 0
    def hook(tally, epoch, logs, seen=set()):
        nonlocal calls
        calls += 1
        tally["epochs"] += 1
        seen.add(epoch)
        note(logs["loss"])
        return calls, dict(tally), set(seen)
    return functools.partial(hook, collections.Counter())

class Mine(keras.callbacks.LambdaCallback):
    in_class = []

callback = Mine(on_epoch_end=make())
"""


def test_what_a_callback_changes_in_closures_and_globals_is_kept_and_what_it_reads_is_not(capsys):
    from elastrain.training.callback_state import CallbackState

    old, new = {"run": "monday"}, {"run": "tuesday"}
    exec(SCRIPT, old), exec(SCRIPT, new)
    state, held_by_script = CallbackState([old["callback"]]), new["losses"]
    old["callback"].on_epoch_end(0, {"loss": 0.5})
    old["callback"].in_class.append(1)

    blobs = carry(state, new["callback"])

    assert (held_by_script, new["best"], new["counts"].tolist()) == ([0.5], 0.5, [0, 1])
    assert new["callback"].on_epoch_end(1, {"loss": 0.2}) == (2, {"epochs": 2}, {0, 1})
    assert (new["Mine"].in_class, new["settings"]) == ([1], {"folder": "tuesday"})
    assert sum(map(len, blobs.values())) < 100
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Mine.on_epoch_end.func.note.rates, a count" in warning


def test_variables_layers_and_generators_are_restored_in_place_and_files_follow_a_new_path(tmp_path):
    import keras
    import tensorflow as tf

    from elastrain.training.callback_state import CallbackState

    class Averager(keras.callbacks.Callback):
        def __init__(self, path):
            super().__init__()
            self.path, self.sums, self.rng = path, [tf.Variable(0.0)], np.random.default_rng(1)
            self.shadow = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    old, new = Averager(str(tmp_path / "monday.h5")), Averager(str(tmp_path / "tuesday/best.h5"))
    state, held_by_script = CallbackState([old]), new.sums[0]
    Path(old.path).write_text("best")
    old.sums[0].assign(6.0)
    old.rng.random(3)

    carry(state, new)

    assert float(held_by_script) == 6.0
    assert new.rng.random() == old.rng.random()
    assert new.shadow.get_weights()[0] == old.shadow.get_weights()[0]
    assert (tmp_path / "tuesday/best.h5").read_text() == "best"
    assert new.path.endswith("tuesday/best.h5")
