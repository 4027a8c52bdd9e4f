"""A pipeline that has been cut means what it meant, and any batch of it can be made first."""

import traceback

import numpy as np
import pytest

from tests.support.waiting import wait_for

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
PLAIN = [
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
    "buckets_after_a_shuffle",
    "no_map",
]


@pytest.mark.parametrize("name", PLAIN + RANDOM)
def test_any_worker_makes_the_same_bytes_which_without_draws_are_plain_tf_datas(kit, case, connect, name):
    link = kit.Counted(connect())
    with kit.opened(case(name), steps=999, makers=kit.makers_of(link)) as inputs:
        has_tail, first = inputs.can_use_data_workers, kit.epoch_of(inputs, 0, stop=1)
        if has_tail:  # only now, since a hook at the epoch's start can change what the worker has to load
            kit.wait_for_trials(inputs, link)
        first, second = first + kit.epoch_of(inputs, 0, start=1), kit.epoch_of(inputs, 1)
        assert "alone" not in inputs.sentences[0] and inputs.can_use_data_workers == has_tail
        wait_for(lambda: (link.made > 1) == has_tail)
    assert has_tail == (name not in ("no_map", "buckets_after_a_shuffle"))

    if name in PLAIN:
        assert kit.digests(first + second) == kit.digests(kit.plain(case(name), epochs=2))
    else:
        assert [kit.digests(each) for each in kit.epochs_of(case(name), steps=999)] == [
            kit.digests(first),
            kit.digests(second),
        ]
        rows = [np.concatenate([batch[0] for batch in epoch]) for epoch in (first, second)]
        drawn = np.concatenate([batch[1] for batch in first + second])
        assert sorted(rows[0]) == sorted(rows[1]) == list(range(22))
        assert len(np.unique(drawn)) >= drawn.size - 3  # whole numbers can meet by chance


@pytest.mark.parametrize("name", ["draws_in_two_maps", "draws_in_python", "Augmenting", "grain_dataset"])
def test_a_resumed_job_draws_the_same_and_another_seed_does_not(kit, case, name):
    expected = kit.digests(kit.epochs_of(case(name))[1][2:])
    snapshot = kit.paused(case(name), 1, 2)
    for seed in (kit.SEED, kit.SEED + 1):
        with kit.opened(case(name), seed=seed) as inputs:
            assert kit.resume(inputs, snapshot) is None
            assert (kit.digests(kit.epoch_of(inputs, 1, start=2)) == expected) == (seed == kit.SEED)


def test_a_shuffle_that_is_repeated_begins_as_in_plain_tf_data_and_then_moves_on(kit, case):
    first, second = map(kit.digests, kit.epochs_of(case("shuffle_after_a_map")))
    assert second != first == kit.digests(kit.plain(case("shuffle_after_a_map")))


def test_shuffles_give_plain_kerass_orders_after_a_look_at_the_data_and_in_a_second_fit(kit):
    def build():
        rows = kit.tf.data.Dataset.range(12).shuffle(12).map(lambda row: row * 2).shuffle(3).batch(6)
        list(rows.take(1))
        return rows

    dataset, ours = kit.built(build), []
    for _ in range(2):
        epochs = kit.epochs_of(lambda: dataset, seeded=True)
        ours += [batch[0].tolist() for epoch in epochs for batch in epoch]

    assert ours == kit.rows_seen_by_plain_keras(lambda: [build()] * 2, epochs=2, shuffle=False)


def test_draws_that_the_script_seeded_alike_stay_alike(kit, case):
    ((images, masks),), _ = kit.epochs_of(case("image_and_mask_seeded_alike"))
    assert np.array_equal(images, masks)
    assert len(np.unique(images, axis=0)) == 8


@pytest.mark.parametrize("seeds", [(1, 2), (0, 42)])
def test_so_do_small_seeds_inside_a_traced_function(kit, seeds):
    tf = kit.tf

    @tf.function
    def jitter(row):
        return tf.random.uniform((), seed=seeds[0]) + tf.random.uniform((), seed=seeds[1])

    def build():
        return tf.data.Dataset.zip(*(tf.data.Dataset.range(50).map(jitter) for _ in range(2))).batch(50)

    ((images, masks),), ((later, _),) = kit.epochs_of(build)
    assert list(images) == list(masks) != list(later)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("listed_files", "cut into a head (from_tensor_slices, shuffle) and a tail (map, batch)"),
        ("cached_after_a_shuffle", "the chief runs the maps before its cache"),
        ("no_map", "since it has no map"),
        ("from_a_generator", "because it comes from a generator"),
        ("draws_before_a_cache", "because a map before its cache draws random numbers"),
        ("cache_in_a_file", "because its cache is a file"),
        ("map_with_a_variable", 'reads the variable "strength"'),
        ("map_with_a_mutable_table", "reads a table that can change"),
        ("python_that_counts", "keeps state"),
        ("split_of_a_shuffled_cache", "its take picks rows from a cache"),
        ("fixed_shuffle_without_a_seed", "no seed but keeps its order"),
    ],
)
def test_it_says_where_the_cut_is_or_what_prevented_one(kit, case, name, words):
    with kit.opened(case(name)) as inputs:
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


def test_the_layout_tells_a_fixed_batch_size(kit, case):
    with kit.opened(case("listed_files")) as fixed, kit.opened(case("no_map")) as free:
        assert (fixed.training.layout.batch_size, free.training.layout.batch_size) == (8, None)
        assert fixed.training.layout.specs[0].shape.as_list() == [None, 4, 4, 3]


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
