"""Keras's callbacks across checkpoints. Each chief is a thread here, with a new model and a new folder."""

import http.server
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.slow

STEPS_AN_EPOCH = 3


class Stopped(Exception):
    pass


def train(cases, folder, callbacks_for, epochs, stop_at=()):
    """The last chief's model and folder. It does what `Chief` does, less the job manager."""
    from elastrain.training import checkpoint
    from elastrain.training.fit_call import FitCall
    from elastrain.training.fit_loop import FitLoop, Position
    from elastrain.training.preparation import prepare
    from elastrain.training.team import Team

    keras, rng = cases.keras, np.random.default_rng(0)
    x, y = rng.normal(size=(4 * STEPS_AN_EPOCH, 2)), rng.normal(size=4 * STEPS_AN_EPOCH)
    blobs, manifests, loops = {}, [], []

    def chief(own, next_ones):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="dense")])
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
        arguments = {"batch_size": 4, "epochs": epochs, "verbose": 0, "callbacks": callbacks_for(own)}
        prepared = prepare(FitCall(model, (x, y), arguments | {"validation_data": (x, y)}), 1, True)
        loops.append(
            loop := FitLoop(prepared)
        )  # they are kept, as a process that has ended cleans nothing up

        def after_step():
            if loop.position.step in stop_at:
                no_files = SimpleNamespace(capture=lambda: ([], {}))
                draft = checkpoint.capture(prepared, loop, 5, no_files, str(own), finished=False)
                shutil.copytree(own, next_ones)
                draft.finish()
                blobs.update(draft.sources)
                manifests.append(checkpoint.write_manifest([draft.entry]))
                raise Stopped

        if manifests:
            (entry,) = checkpoint.read_manifest(manifests[-1])
            loop.begin_within(Position(**entry.position))
            checkpoint.restore(entry, prepared, loop, SimpleNamespace(read=blobs.get), str(own))
        else:
            loop.begin()
        loop.run(Team(prepared, 5), after_step)
        return model

    (folder / "0").mkdir(parents=True)
    for number in range(len(stop_at) + 1):
        own = folder / str(number)
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(chief, own, folder / str(number + 1)).result(), own
            except Stopped:
                continue


def state_of(model):
    return [variable.numpy().tobytes() for variable in model.weights + model.optimizer.variables]


@pytest.fixture
def monitor(monkeypatch):
    """A server for RemoteMonitor: its address, and the epochs that it has heard of."""
    epochs = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            epochs.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["epoch"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", epochs
        server.shutdown()


def test_a_chief_that_is_replaced_each_epoch_stops_at_the_same_rates_and_weights(
    cases, tmp_path, monitor, capsys
):
    built_in, (address, heard_of) = cases.keras.callbacks, monitor
    scores = [0.5, 0.2, 0.4, 0.3, 0.3, 0.3, 0.3, 0.1]

    def callbacks_for(folder):
        factors = [0.9, 0.8, 0.7, 0.9, 0.8, 0.7, 0.9, 0.8]
        watch = {"monitor": "score", "mode": "min"}
        return [
            built_in.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])),
            built_in.SwapEMAWeights(),
            built_in.EarlyStopping(patience=5, restore_best_weights=True, **watch),
            built_in.ReduceLROnPlateau(patience=1, cooldown=2, factor=0.5, **watch),
            built_in.LearningRateScheduler(lambda epoch, rate: rate * factors.pop()),
            built_in.ModelCheckpoint(
                folder / "best.weights.h5", save_best_only=True, save_weights_only=True, **watch
            ),
            built_in.BackupAndRestore(str(folder / "backup"), save_freq=2, double_checkpoint=True),
            built_in.CSVLogger(str(folder / "epochs.csv")),
            built_in.RemoteMonitor(address, send_as_json=True),
            built_in.TerminateOnNaN(),
        ]

    expected, expected_folder = train(cases, tmp_path / "one", callbacks_for, 8)
    # After the first, a middle or the last step of an epoch.
    found, folder = train(cases, tmp_path / "many", callbacks_for, 8, stop_at=[1, 5, 9, 10, 14, 18, 19])

    assert folder.name == "7"
    assert found.history.epoch == heard_of[:7] == heard_of[7:] == list(range(7))
    assert found.history.history == expected.history.history
    assert state_of(found) == state_of(expected)
    assert (folder / "epochs.csv").read_text() == (expected_folder / "epochs.csv").read_text()
    assert not (folder / "backup").exists()
    found.load_weights(folder / "best.weights.h5")
    expected.load_weights(expected_folder / "best.weights.h5")
    assert state_of(found) == state_of(expected)
    assert found.optimizer.iterations == 2 * STEPS_AN_EPOCH
    assert "cannot keep" not in capsys.readouterr().err


def test_tensorboard_has_each_value_once_after_a_resume(cases, tmp_path):
    pytest.importorskip("tensorboard", reason="Keras's TensorBoard callback needs the tensorboard package")

    def values_in(folder):
        return sorted(
            (path.parent.name, value.tag, event.step, value.tensor.tensor_content)
            for path in folder.glob("*/events.out.*")
            for event in cases.tf.compat.v1.train.summary_iterator(str(path))
            for value in event.summary.value
        )

    def callbacks_for(folder):
        return [cases.keras.callbacks.TensorBoard(folder, update_freq=2, write_graph=False)]

    expected = values_in(train(cases, tmp_path / "one", callbacks_for, 3)[1])
    found = values_in(train(cases, tmp_path / "two", callbacks_for, 3, stop_at=[5])[1])

    assert {tag for _, tag, _, _ in expected} >= {"batch_loss", "epoch_loss"}
    assert found == expected
