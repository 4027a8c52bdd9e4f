"""A resume is exact, or it does not happen unasked. An epoch of these scripts has three steps."""

import json

import pytest

pytestmark = pytest.mark.slow


EXACT = {
    "the built-in callbacks": (
        """
        scores, factors = [0.5, 0.2, 0.4, 0.3, 0.3, 0.3, 0.3, 0.1], [0.9, 0.8, 0.7] * 3
        watch = {"monitor": "score", "mode": "min"}
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
        history = fit(
            each_epoch(lambda epoch, logs: logs.update(score=scores[epoch])),
            callbacks.SwapEMAWeights(),
            callbacks.EarlyStopping(patience=5, restore_best_weights=True, **watch),
            callbacks.ReduceLROnPlateau(patience=1, cooldown=2, factor=0.5, **watch),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * factors.pop()),
            callbacks.ModelCheckpoint("b.weights.h5", save_best_only=True, save_weights_only=True, **watch),
            callbacks.BackupAndRestore("backup", save_freq=2, double_checkpoint=True),
            callbacks.CSVLogger("epochs.csv"),
            callbacks.TerminateOnNaN(),
            epochs=8, validation_data=(x, y), verbose=1,
        )
        model.load_weights("b.weights.h5")
        assert history.epoch == list(range(7)) and model.optimizer.iterations == 6
        result.update(history=history.history, csv=open("epochs.csv").read(), files=sorted(os.listdir()))
        """,
        [1, 5, 9, 10, 19],
    ),
    "a large global and an object of the script's own class": (
        """
        class Tally:
            __slots__ = ("count",)
            in_class = []

        total, tally, best = np.zeros(175_000), Tally(), None
        tally.count, words = 0, [np.str_("a")]

        def make():
            calls = 0
            def note(counter, batch, logs, seen=set()):
                global best
                nonlocal calls
                total[:6] += model.get_weights()[0].ravel()
                tally.count, calls, best = tally.count + 1, calls + 1, (logs["loss"], next(numbers))
                counter[batch] += 1
                seen.add(calls), Tally.in_class.append(calls), words.append(np.str_(f"w{calls}"))
                result.update(calls=calls, counter=dict(counter), seen=sorted(seen))
            return functools.partial(note, collections.Counter())

        numbers, alias = itertools.count(), total[:6]
        fit(callbacks.LambdaCallback(on_train_batch_end=make()))
        assert (tally.count, best[1]) == (9, 8)
        result.update(total=alias.tolist(), best=best, words=words, in_class=Tally.in_class)
        """,
        [2, 7],
    ),
    "variables, models and generators of a callback": (
        """
        class Averager(callbacks.Callback):
            def __init__(self):
                self.rng, self.shadow = np.random.default_rng(1), keras.models.clone_model(model)
                self.noise = tf.random.Generator.from_seed(3)
            def on_train_begin(self, logs):
                self.sums = [tf.Variable(tf.zeros_like(each)) for each in model.weights]
            def on_train_batch_end(self, batch, logs):
                draws = [self.rng.random(), np.random.rand(), self.noise.normal(()), tf.random.normal(())]
                for total, weight in zip(self.sums, model.weights):
                    total.assign_add(weight * float(sum(draws) + keras.random.normal(())))
                self.shadow.layers[0].bias.assign_add(self.sums[1])

        fit(averager := Averager())
        fit()
        result["sums"] = averager.sums[0].numpy().tolist(), averager.shadow.get_weights()[1].tolist()
        """,
        [4, 11],
    ),
    "what a first fit has changed": (
        """
        def freeze(epoch, logs):
            model.get_layer("a").trainable = False
            result["epochs"] = result.get("epochs", 0) + 1
        result["first"] = fit(each_epoch(freeze)).history
        model.compile("sgd", "mse")
        before = model.get_weights()[0]
        fit(each_epoch(freeze))
        assert (before == model.get_weights()[0]).all() and result["epochs"] == 6
        """,
        [11, 16],
    ),
    "a setting that the graph took as it was at the first step": (
        """
        def meddle(epoch, logs):
            model.optimizer.momentum = model.layers[1].rate = 0.9 - 0.1 * epoch
        fit(callbacks.LambdaCallback(on_epoch_begin=meddle))
        result["rate"] = model.layers[1].rate
        """,
        [4, 8],
    ),
    "a model that the first step builds": (
        """
        class Own(keras.Model):
            def __init__(self):
                super().__init__()
                self.blocks, self.norm = [layers.Dense(4), layers.Dense(1)], layers.BatchNormalization()
            def call(self, inputs):
                self.latest = self.norm(self.blocks[0](inputs))
                return self.blocks[1](self.latest)

        class Peek(callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                self.kernel, result[epoch] = model.blocks[0].kernel, model.predict(x, verbose=0).tolist()

        model = Own()
        model.compile("adam", "mse", metrics=["mae"])
        result["history"] = fit(peek := Peek(), validation_split=0.25, batch_size=4).history
        assert peek.kernel is model.blocks[0].kernel
        """,
        [1, 5],
    ),
    "a whole step": (
        """
        model.compile("adam", "dice")
        result["history"] = fit(x=x[:11], y=y[:11], batch_size=4, validation_data=(x, y)).history
        """,
        [2, 4],
    ),
    "weights of rows that a callback rewrites": (
        """
        weights = np.ones(12, "float32")
        def reweigh(epoch, logs):
            weights[:] = np.random.uniform(size=12)
        fit(each_epoch(reweigh), sample_weight=weights)
        """,
        [4],
    ),
    "a folder named by the time": (
        """
        os.makedirs(run := f"runs/{time.time_ns()}")
        log = open(f"{run}/log.txt", "w")
        class Own(callbacks.Callback):
            def on_train_begin(self, logs):
                self.file = open(f"{run}/own.txt", "w")
            def on_train_batch_end(self, batch, logs):
                print(batch, file=self.file), print(batch, file=log)
            def on_train_end(self, logs):
                self.file.close()

        saver = callbacks.ModelCheckpoint(run + "/e{epoch:02d}.weights.h5", save_weights_only=True)
        fit(saver, callbacks.CSVLogger(run + "/log.csv"), Own())
        fit(epochs=1)
        model.load_weights(run + "/e01.weights.h5")
        log.close()
        result.update({name: open(f"{run}/{name}").read() for name in ("log.csv", "log.txt", "own.txt")})
        result.update(files=sorted(os.listdir(run)), runs=len(os.listdir("runs")))
        """,
        [4, 7, 10],
    ),
    "TensorBoard": (
        """
        import glob
        fit(callbacks.TensorBoard("logs", update_freq=2, write_graph=False), validation_data=(x, y))
        result["values"] = sorted(
            (path.split("/")[1], value.tag, event.step, value.tensor.tensor_content)
            for path in glob.glob("logs/*/events.out.*")
            for event in tf.compat.v1.train.summary_iterator(path)
            for value in event.summary.value
        )
        assert {each[1] for each in result["values"]} >= {"batch_loss", "epoch_loss"}
        """,
        [5],
    ),
    "a fit that raised, and one that was plain Keras": (
        """
        try:
            fit(each_epoch(lambda epoch, logs: 1 / 0))
        except ZeroDivisionError:
            model.compile("sgd", "mse", run_eagerly=True)
        fit(epochs=1)
        model.compile("adam", "mse")
        fit()
        """,
        [5, 8],
    ),
    "a pipeline with a cache on a shared disk": (
        """
        rows = tf.data.Dataset.from_tensor_slices((x, y)).cache(f"{shared}/cache").shuffle(12)
        fit(x=rows.map(lambda x, y: (x + tf.random.normal((), dtype=x.dtype), y)).batch(4))
        """,
        [1, 5],
    ),
    "TensorFlow's own checkpoints": (
        """
        saved = tf.train.Checkpoint(model=model, step=tf.Variable(0))
        manager = tf.train.CheckpointManager(saved, "saved", max_to_keep=2)
        fit(each_epoch(lambda epoch, logs: (saved.step.assign_add(1), manager.save())), epochs=4)
        result["saved"] = int(saved.step), manager.latest_checkpoint, sorted(os.listdir("saved"))
        """,
        [7],
    ),
    "Keras objects that a callback makes": (
        """
        class Watcher(callbacks.Callback):
            def on_train_begin(self, logs):
                self.features = keras.Model(model.inputs[0], model.get_layer("a").output)
                self.mean = keras.metrics.Mean()
            def on_epoch_end(self, epoch, logs):
                result[epoch] = float(self.mean(self.features(x)))
        fit(Watcher())
        """,
        [4, 7],
    ),
    "a shuffled dataset that a callback reads": (
        """
        rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(12).batch(4)
        def peek(epoch, logs):
            result[len(result)] = next(iter(rows))[1].numpy().tolist()
        fit(each_epoch(peek))
        fit(each_epoch(peek), x=rows)
        fit(each_epoch(peek), x=rows, epochs=2)
        """,
        [4, 13, 19],
    ),
    "a CSV writer, and files named anew at each start": (
        """
        import csv, tempfile
        file, temporary, name = open("rows.csv", "w"), tempfile.TemporaryDirectory(dir=shared), f"run{start}"
        os.makedirs(f"by-time/{(stamp := str(time.time_ns()))}")
        writer = csv.DictWriter(file, ["loss"])
        writer.writeheader()
        def save(epoch, logs):
            writer.writerow(logs), open(f"by-time/{stamp}/{epoch}", "w").close()
            open(f"{name}_e{epoch}.txt", "w").close(), open(f"{temporary.name}/{epoch}", "w").close()
        fit(each_epoch(save))
        file.close()
        assert os.listdir("by-time") == [stamp] and len(os.listdir(f"by-time/{stamp}")) == 3
        assert all(os.path.exists(f"{name}_e{epoch}.txt") for epoch in range(3))
        result.update(rows=open("rows.csv").read(), files=sorted(os.listdir(temporary.name)))
        """,
        [7],
    ),
    "a generator": (
        """
        def batches():
            while True:
                rows = np.random.choice(12, 4)
                yield x[rows], y[rows]
        fit(each_epoch(lambda epoch, logs: np.random.rand()), x=batches(), steps_per_epoch=3)
        """,
        [2, 7],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_resume_brings_back(job, name, tmp_path):
    source, stops = EXACT[name]
    (tmp_path / "one").mkdir(), (tmp_path / "other").mkdir()
    undisturbed, stopped = job(source), job(source)

    expected = undisturbed.run(shared=tmp_path / "one")

    assert stopped.run(stops, shared=tmp_path / "other") == expected, stopped.held
    assert not stopped.report["inexact_resume_reason"]
    for field in ("step", "metrics", "weights_sha256"):
        assert stopped.report[field] == undisturbed.report[field]


INEXACT = {
    "cannot keep draws, a generator": """
        draws = (each for each in itertools.count())
        fit(each_epoch(lambda epoch, logs: next(draws)))
        """,
    "cannot keep Own.rule, a function": """
        class Own(callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                self.rule = lambda: epoch
        fit(Own())
        """,
    "cannot keep file, a File": """
        import h5py
        file = h5py.File("losses.h5", "w")
        fit(each_epoch(lambda epoch, logs: file.create_dataset(str(epoch), data=logs["loss"])))
        """,
    "compiled the model again": """
        def again(epoch, logs):
            model.compile("adam", "mse")
            model.make_train_function()
        fit(each_epoch(again))
        """,
    "the training input differs": """
        x[0, 0] = start
        fit()
        """,
    "rows.csv": """
        with open(f"{shared}/rows.csv", "w") as file:
            file.writelines(f"{row},{row * start if row > 8 else 0},1\\n" for row in range(12))
        rows = tf.data.experimental.CsvDataset(f"{shared}/rows.csv", [0.0] * 3)
        fit(x=rows.map(lambda a, b, c: (tf.stack([a, b]) / 99, c)).batch(4))
        """,
    "1.png": """
        os.makedirs(f"{shared}/images/cats", exist_ok=True)
        for name in [*"abcdefghijkl", *"1" * (start > 1)]:
            if not os.path.exists(path := f"{shared}/images/cats/{name}.png"):
                keras.utils.save_img(path, np.zeros((1, 2, 1)), scale=False)
        images = keras.utils.image_dataset_from_directory(f"{shared}/images", image_size=(1, 2), batch_size=4)
        fit(x=images.map(lambda image, label: (image[:, 0, :, 0], label)).take(3))
        """,
    "builds another step": """
        model.layers[1].rate = start / 10
        fit()
        """,
    "Keras was 3.1 and is now 3.2": """
        monkeypatch.setattr(keras, "__version__", f"3.{min(start, 2)}")
        fit(epochs=1)
        fit()
        """,
}


@pytest.mark.parametrize("cause", INEXACT)
def test_a_resume_that_would_not_be_exact_waits_for_permission(job, cause, tmp_path, monkeypatch):
    stopped, given = job(INEXACT[cause]), {"shared": tmp_path, "monkeypatch": monkeypatch}
    stopped.start(5, **given)
    if "cannot keep" in cause or "compiled" in cause:  # known beforehand, so the scheduler leaves it running
        assert cause in stopped.report["inexact_resume_reason"]

    assert stopped.start(**given) is None
    assert cause in stopped.held
    stopped.may_resume_inexact = True
    if "Keras was" in cause:  # the next resume does not ask about the same change
        stopped.start(7, **given)
        assert stopped.report["inexact_since_step"] == 5
        stopped.may_resume_inexact = False
        assert stopped.start(**given)
    else:
        assert stopped.start(**given)
        assert (stopped.report["inexact_since_step"], stopped.report["step"]) == (5, 9)


def test_a_fit_that_raised_only_before_the_stop_holds_the_job(job):
    stopped = job(
        """
        try:
            fit(each_epoch(lambda epoch, logs: 1 / (start - 1)))
        except ZeroDivisionError:
            pass
        fit()
        """
    )
    stopped.start(5)

    assert stopped.start() is None
    assert "fit call 1 raised before" in stopped.held


def test_a_damaged_file_that_both_checkpoints_share_holds_the_job_and_costs_no_weights(job):
    source = 'open("notes.txt", "w").write("notes"); fit()'
    stopped = job(source)
    stopped.start(2), stopped.start(4)
    stopped.damage(b"notes")

    assert stopped.start() is None
    assert "work/notes.txt is damaged" in stopped.held
    stopped.may_resume_inexact = True
    assert stopped.start() == job(source).run()
    assert stopped.report["inexact_since_step"] == 4


def test_weights_of_an_earlier_fit_that_the_job_manager_loses_are_stored_again(job):
    source = "fit(); lose(); fit()"
    stopped = job(source)

    def lose():
        (first,) = json.loads(stopped.blobs[stopped.checkpoints[0]["manifest_digest"]])["fits"]
        del stopped.blobs[first["variables"]]

    stopped.start(14, lose=lose)

    assert stopped.start(lose=lambda: None) == job(source).run(lose=lambda: None)


def test_a_secret_that_a_callback_holds_is_in_no_checkpoint_and_comes_back(job, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2hunter2")
    stopped = job(
        """
        class Notifier(callbacks.Callback):
            def __init__(self):
                self.key, self.password = os.environ["KEY"], "written in the script"
            def on_epoch_end(self, epoch, logs):
                result[epoch] = f"Bearer {self.key}"
        fit(Notifier())
        """
    )

    assert stopped.run([5])[0] == "Bearer hunter2hunter2"
    assert not [each for each in stopped.blobs.values() if b"hunter2" in each or b"in the script" in each]
