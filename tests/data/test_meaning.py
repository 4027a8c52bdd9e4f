"""Inputs whose meaning a careless cut would change."""

import contextlib

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def rows_of(kit, inputs, epoch, leaf=0):
    batches = (inputs.training.batch(kit.SEED, kit.Place(epoch, index, epoch, index)) for index in range(5))
    return np.concatenate([batch.rows()[leaf].ravel() for batch in batches]).tolist()


def why_uncut(kit, build, **arguments):
    with contextlib.closing(kit.opened(build, **arguments)) as inputs:
        assert "training" not in inputs.opened
        return inputs.sentences[0]


def batches_of(kit, get, end_epoch=lambda self: None):
    members = {"num_batches": 5, "__getitem__": get, "on_epoch_end": end_epoch, "rows": None}
    dataset = type("Rows", (kit.keras.utils.PyDataset,), members)()
    dataset.rows = np.arange(50.0)
    return dataset


def test_a_generator_that_only_hooks_and_late_batches_use_is_keyed(kit):
    def second_epoch(unrelated_draws):
        generator = np.random.default_rng(0)

        def get(self, index):
            return self.rows[index * 10 :][:10, None] + (generator.random() if index == 3 else 0)

        dataset = batches_of(kit, get, lambda self: generator.shuffle(self.rows))
        with contextlib.closing(kit.opened(lambda: dataset, shuffle=False)) as inputs:
            with inputs.holding_generators():
                generator.random(unrelated_draws)
            return rows_of(kit, inputs, 1)

    assert second_epoch(0) == second_epoch(7)


@pytest.mark.parametrize("when", [0, 4])
def test_a_dataset_that_shuffles_itself_as_it_is_read_stays_with_the_chief(kit, when):
    def get(self, index):
        batch = self.rows[index * 10 :][:10, None].copy()
        if index == when:
            self.rows = np.random.permutation(50).astype(float)
        return batch

    assert "keeps state" in why_uncut(kit, lambda: batches_of(kit, get), shuffle=False)


def test_a_split_of_a_shuffled_cache_is_left_to_the_scripts_own_dataset(kit):
    rows = kit.tf.data.Dataset.range(50).shuffle(50, seed=3).cache()
    assert "its take picks rows from a cache" in why_uncut(kit, lambda: rows.take(40).batch(10))


def test_so_is_a_fixed_shuffle_without_a_seed(kit):
    def build():
        kit.tf.random.set_seed(None)
        rows = kit.tf.data.Dataset.range(50).shuffle(50, reshuffle_each_iteration=False)
        kit.tf.random.set_seed(kit.SEED)
        return rows.take(40).batch(10)

    assert "no seed but keeps its order" in why_uncut(kit, build)


@pytest.mark.parametrize("seeds", [(1, 2), (0, 42)])
def test_small_seeds_inside_a_traced_function_keep_an_image_and_its_mask_together(kit, seeds):
    tf = kit.tf

    @tf.function
    def jitter(row):
        return tf.random.uniform((), seed=seeds[0]) + tf.random.uniform((), seed=seeds[1])

    def build():
        return tf.data.Dataset.zip(*(tf.data.Dataset.range(50).map(jitter) for _ in range(2))).batch(10)

    with contextlib.closing(kit.opened(build)) as inputs:
        assert rows_of(kit, inputs, 0) == rows_of(kit, inputs, 0, leaf=1) != rows_of(kit, inputs, 1)


def test_so_do_two_generators_with_one_seed(kit):
    for_images, for_masks = np.random.default_rng(1), np.random.default_rng(1)
    dataset = batches_of(kit, lambda self, index: (for_images.random((10, 1)), for_masks.random((10, 1))))
    with contextlib.closing(kit.opened(lambda: dataset)) as inputs:
        assert rows_of(kit, inputs, 0) == rows_of(kit, inputs, 0, leaf=1) != rows_of(kit, inputs, 1)


def test_arrays_objects_and_grain_maps_that_a_callback_changes_are_noticed(kit):
    import grain

    class Strength:
        def __init__(self):
            self.value = 1.0

        def harden(self):
            self.value *= 2

    weights, strength, settings = np.ones((10, 1)), Strength(), {"noise": 1.0}

    def reweigh(epoch, logs):
        weights[:] = epoch

    for build, hook in [
        (lambda: batches_of(kit, lambda self, index: weights * 1), reweigh),
        (
            lambda: batches_of(kit, lambda self, index: np.full((10, 1), strength.value)),
            lambda *_: strength.harden(),
        ),
        (
            lambda: grain.MapDataset.range(50).map(lambda n: n * settings["noise"]).batch(10),
            lambda *_: settings.clear(),
        ),
    ]:
        callbacks = [kit.keras.callbacks.LambdaCallback(on_epoch_end=hook)]
        assert "may change something" in why_uncut(kit, build, callbacks=callbacks)


def test_a_step_that_holds_the_generators_can_still_wait_for_a_batch_that_draws(kit):
    dataset = batches_of(kit, lambda self, index: np.random.normal(size=(10, 1)))
    inputs = kit.opened(lambda: dataset)
    with contextlib.closing(inputs), inputs.holding_generators(), inputs.generators.released():
        assert len(rows_of(kit, inputs, 0)) == 50
