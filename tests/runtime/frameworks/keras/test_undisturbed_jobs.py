"""What a chief draws and reports when nothing stops it."""

import pytest

pytestmark = pytest.mark.slow


def test_a_checkpoint_that_fails_is_reported_and_the_job_trains_on(job, monkeypatch):
    from elastrain_runtime.core.node import Refused

    def refuse(folder, digests):
        raise Refused("The disk is full.")

    failing = job("fit()")
    monkeypatch.setattr(failing, "write_blobs", refuse)
    failing.is_asked_to_pause = True

    assert failing.start() == job("fit()").run()
    assert (failing.report["checkpoint_error"], failing.held) == ("The disk is full.", None)
    assert failing.report["failed_checkpoints"] > 1


def test_a_job_reports_the_epoch_whose_weights_it_kept_with_what_callbacks_added(job):
    finished = job(
        """
        add = each_epoch(lambda epoch, logs: logs.update(val_score=[0.5, 0.2, 0.4][epoch]))
        stopper = callbacks.EarlyStopping("val_score", mode="min", patience=5, restore_best_weights=True)
        result.update(fit(add, stopper).history)
        """
    )
    history = finished.run()

    assert finished.report["metrics"] == {"loss": history["loss"][1], "val_score": 0.2}


@pytest.mark.parametrize(
    "pipeline",
    [
        "Dataset.from_generator(lambda: range(4), tf.float32, ()).map(draw)",
        "Dataset.range(4).map(draw).filter(lambda number: number >= 0)",
        "Dataset.range(1).interleave(lambda _: Dataset.range(99, output_type='float32').shuffle(99)).take(4)",
    ],
)
def test_epochs_of_an_unseeded_script_draw_unlike_numbers_as_they_do_without_us(job, pipeline):
    losses = job(
        f"""
        Dataset, draw = tf.data.Dataset, lambda _: tf.random.uniform(())
        model.compile(keras.optimizers.SGD(0.0), "mae")
        result.update(fit(x={pipeline}.map(lambda number: ([0.0, 0.0], number)).batch(4)).history)
        """
    ).run()["loss"]

    assert len(set(losses)) == 3
