"""A pipeline that has been cut means what it meant, and any rows of it can be made first."""

import contextlib
import functools
import json
import traceback

import numpy as np
import pytest

pytestmark = pytest.mark.slow

RANDOM = [
    "tensorflow_draws",
    "draws_in_traced_functions_branches_and_loops",
    "keras_layers_and_generators",
    "draws_in_two_maps",
    "draws_in_python",
    "Augmenting",
    "grain_dataset",
]


@pytest.fixture
def case(pipelines, files):
    return lambda name: functools.partial(getattr(pipelines, name), files)


@pytest.mark.parametrize(
    "name",
    [
        "maps_around_a_batch",
        "listed_files",
        "shuffled_batches",
        "interleaved_records",
        "records_read_in_parallel",
        "zipped_and_filtered",
        "cached_after_a_shuffle",
        "padded_text",
        "python_functions",
        "mixed_sources",
        "closures_of_a_loop",
        "images_from_a_directory",
        "two_streams_of_batches_mixed",
        "ragged_on_the_way",
        "time_series",
        "no_map",
    ],
)
def test_without_random_maps_it_gives_the_bytes_of_plain_tf_data(kit, case, name):
    first, second = kit.epochs_of(case(name), steps_per_epoch=999)
    assert kit.digests(first + second) == kit.digests(kit.plain(case(name), epochs=2))


def test_a_shuffle_that_is_repeated_begins_as_in_plain_tf_data_and_then_moves_on(kit, case):
    first, second = map(kit.digests, kit.epochs_of(case("shuffle_after_a_map")))
    assert second != first == kit.digests(kit.plain(case("shuffle_after_a_map")))


@pytest.mark.parametrize("name", RANDOM)
def test_each_row_comes_once_an_epoch_with_draws_of_its_own_that_a_newcomer_repeats(kit, case, name):
    epochs = kit.epochs_of(case(name))
    rows = [np.concatenate([batch[0] for batch in epoch]) for epoch in epochs]
    drawn = np.concatenate([batch[1] for epoch in epochs for batch in epoch])

    assert sorted(rows[0]) == sorted(rows[1]) == list(range(22))
    assert len(np.unique(drawn)) >= drawn.size - 3  # whole numbers can meet by chance
    with contextlib.closing(kit.opened(case(name))) as newcomer:
        batch = newcomer.training.batch(kit.SEED, kit.Place(1, 2, 1, 2))
        assert kit.digests([batch.rows()]) == kit.digests([epochs[1][2]])
        other_seed = newcomer.training.batch(kit.SEED + 1, kit.Place(1, 2, 1, 2))
        assert not np.array_equal(other_seed.rows()[1], batch.rows()[1])


def test_draws_that_the_script_seeded_alike_stay_alike(kit, case):
    ((images, masks),), _ = kit.epochs_of(case("image_and_mask_seeded_alike"))
    assert np.array_equal(images, masks)
    assert len(np.unique(images, axis=0)) == 8


def test_a_trainer_prepares_its_own_rows_of_the_step_that_it_is_asked_for_and_no_others(kit):
    tf, seen = kit.tf, []

    def build():
        def load(row):
            noted = tf.numpy_function(lambda row: seen.append(int(row)) or row, [row], tf.int64)
            return tf.ensure_shape(noted, ()), tf.random.normal(())

        return tf.data.Dataset.range(10_005).map(load).batch(10)

    with contextlib.closing(kit.opened(build, epochs=1)) as inputs:
        for index, rows in [(999, [9996, 9997, 9998, 9999]), (1000, [10_003, 10_004])]:
            place = kit.Place(0, index, 0, index)
            whole = inputs.training.batch(kit.SEED, place).rows()
            with contextlib.closing(kit.opened(build, epochs=1)) as third_of_three:
                seen.clear()
                own = third_of_three.training.batch(kit.SEED, place, kit.Share(2, 4, 4))
            start = len(own) - len(rows)

            assert set(rows) <= set(seen) <= {*rows, 10_003, 10_004}
            assert kit.digests([own.rows(start, len(own))]) == kit.digests([[each[start:] for each in whole]])


def test_a_newcomer_runs_a_py_datasets_hooks_but_none_of_its_earlier_batches(kit, pipelines):
    dataset = pipelines.Augmenting()
    with contextlib.closing(kit.opened(lambda: dataset, epochs=9, shuffle=False)) as inputs:
        dataset.asked.clear()
        inputs.training.batch(kit.SEED, kit.Place(7, 5, 7, 5))
    assert dataset.asked == [5]


def test_a_dataset_that_is_fitted_again_is_shuffled_otherwise(kit, case):
    dataset = kit.built(case("no_map"))
    first, second = (kit.digests(kit.epochs_of(lambda: dataset, 1)[0]) for _ in range(2))
    assert first != second


def test_code_that_draws_only_now_and_then_is_keyed_too(kit):
    class Rare(kit.keras.utils.PyDataset):
        num_batches = 4

        def __getitem__(self, index):
            return np.random.normal(size=(2, 1)) if index == 3 else np.zeros((2, 1))

    def last_batch(unrelated_draws):
        with contextlib.closing(kit.opened(Rare, shuffle=False)) as inputs:
            np.random.normal(size=unrelated_draws)
            return kit.digests(kit.epoch_of(inputs))[-1]

    assert last_batch(0) == last_batch(5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("listed_files", "cut into a head (from_tensor_slices, shuffle) and a tail (map, batch)"),
        ("cached_after_a_shuffle", "every process repeats the maps before its cache"),
        ("no_map", "since it has no map"),
        ("from_a_generator", "because it comes from a generator"),
        ("draws_before_a_cache", "because a map before its cache draws random numbers"),
        ("random_filter", "because its filter draws random numbers"),
        ("cache_in_a_file", "only one process can write"),
        ("map_with_a_variable", 'reads the variable "strength"'),
        ("python_that_counts", "keeps state"),
        ("buckets_after_a_shuffle", "its group_by_window comes after a shuffle"),
    ],
)
def test_it_says_where_the_cut_is_or_what_prevented_one(kit, case, name, words):
    with contextlib.closing(kit.opened(case(name))) as inputs:
        assert words in inputs.sentences[0]
        assert kit.epoch_of(inputs)


def test_the_order_of_an_interleave_does_not_depend_on_the_cores(kit):
    data = kit.tf.data

    def build(**arguments):
        return (
            data.Dataset.range(20).interleave(lambda n: data.Dataset.range(n, 40, 20), **arguments).batch(40)
        )

    (ours,) = kit.epochs_of(lambda: build(num_parallel_calls=data.AUTOTUNE, deterministic=False), 1)
    assert kit.digests(ours) == kit.digests(kit.plain(lambda: build(cycle_length=16)))


def test_a_py_dataset_that_a_callback_may_change_stays_with_the_chief(kit, pipelines):
    dataset = pipelines.Augmenting()
    curriculum = kit.keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: dataset.rows.sort())
    inputs = kit.opened(lambda: dataset, callbacks=[curriculum])
    assert "the callback LambdaCallback refers to it" in inputs.sentences[0]


def test_so_does_python_code_whose_settings_a_callback_changes(kit):
    tf, settings, strength, losses = kit.tf, {"noise": 1.0}, 1.0, []

    def scaled(row):
        return row * settings["noise"] * strength

    def build():
        return tf.data.Dataset.range(4).map(lambda row: tf.numpy_function(scaled, [row], tf.float64)).batch(2)

    def harden(epoch, logs):
        nonlocal strength
        strength *= 2

    for hook, is_cut in [
        (lambda epoch, logs: settings.update(noise=epoch), False),
        (harden, False),
        (lambda epoch, logs: print(settings, strength), True),
        (lambda epoch, logs: losses.append(logs), True),
    ]:
        inputs = kit.opened(build, callbacks=[kit.keras.callbacks.LambdaCallback(on_epoch_end=hook)])
        assert ("may change something" not in inputs.sentences[0]) == bool(inputs.opened) == is_cut


def test_a_fit_call_from_a_checkpoint_of_format_1_is_read_in_order_as_it_was_then(kit, case):
    from elastrain.training import checkpoint

    keys = ["release", "finished", "seed", "position", "fingerprint", "layout", "variables", "callbacks"]
    saved = dict.fromkeys([*keys, "values", "last_batch", "files", "arrays"])
    manifest = {"format": 1, "fits": [saved | {"reads": [["training", "read", 0, 0, 2]]}]}
    (entry,) = checkpoint.read_manifest(json.dumps(manifest).encode())

    call = kit.FitCall(kit.MODEL, (kit.built(case("listed_files")),), {})
    inputs = kit.Inputs(call, exact=True, may_cut=entry.cut_inputs is not None)
    inputs.reads.repeat(entry.reads, kit.SEED)

    assert inputs.reads.digest_of_last_batch() == kit.digests(kit.plain(case("listed_files")))[1]
    assert inputs.digests is None, "so its later checkpoints are read in the same way"


@pytest.mark.parametrize("bad_row", [1, 13], ids=["in the first batch", "later"])
def test_a_file_that_cannot_be_decoded_is_named_with_the_line_that_failed(kit, pipelines, files, bad_row):
    paths = sorted(map(str, files.glob("images/*/*.jpg")))
    paths[bad_row] = str(files / "0.tfrecord")

    with pytest.raises(kit.tf.errors.InvalidArgumentError) as raised:
        kit.epochs_of(lambda: pipelines.Dataset.from_tensor_slices(paths).map(pipelines._decode).batch(8))

    text = "".join(traceback.format_exception_only(raised.value))
    assert f"row {bad_row % 8} of batch {bad_row // 8} of pass 0" in text
    assert paths[bad_row] in text
    assert "in _decode\n" in text
