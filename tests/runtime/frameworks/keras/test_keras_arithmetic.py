"""A step in parts means what plain Keras's step means. These run in this process, through `elastrain.fit`."""

import warnings

import numpy as np
import pytest

import elastrain

pytestmark = pytest.mark.slow


def train(cases, name, fit):
    """Everything that training leaves, and what it warned of."""
    cases.keras.utils.set_random_seed(3)
    model, arguments = getattr(cases, name)(np.random.default_rng(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = fit(
            model, **{"shuffle": False, "verbose": 0, "epochs": 2, "batch_size": 8} | arguments
        ).history
    variables = [
        np.asarray(variable.numpy(), float) for variable in model.weights + model.optimizer.variables
    ]
    return variables, history, [str(w.message) for w in caught if "fit call" in str(w.message)]


def assert_trains_like_keras(cases, name, tolerance=2e-4):
    expected, expected_history, _ = train(cases, name, lambda model, **kw: model.fit(**kw))
    found, history, notes = train(
        cases, name, lambda model, **kw: elastrain.fit(model, logical_workers=4, **kw)
    )
    assert len(found) == len(expected)
    for ours, keras_own in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, keras_own, rtol=tolerance, atol=tolerance / 10)
    assert history.keys() == expected_history.keys()
    for metric, values in expected_history.items():
        np.testing.assert_allclose(history[metric], values, rtol=tolerance, err_msg=metric)
    return notes


@pytest.mark.parametrize("logical_workers", [1, 2, 4])
def test_the_first_step_is_plain_arithmetic(cases, logical_workers):
    keras, rng = cases.keras, np.random.default_rng(0)
    keras.utils.set_random_seed(1)
    x, y = rng.normal(size=(12, 3)), rng.normal(size=(12, 1))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    kernel, bias = model.get_weights()

    history = elastrain.fit(model, x, y, batch_size=12, verbose=0, logical_workers=logical_workers).history

    error = x @ kernel + bias - y
    assert history["loss"] == pytest.approx([np.mean(error**2)], rel=1e-5)
    np.testing.assert_allclose(model.get_weights()[0], kernel - 0.1 * 2 * x.T @ error / 12, rtol=1e-5)
    np.testing.assert_allclose(model.get_weights()[1], bias - 0.1 * 2 * error.mean(), rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "convolutions_with_adam",
        "nine_rows_in_batches_of_eight",
        "masked_rows_of_unlike_length",
        "masked_embeddings_with_adam_and_clipping",
        "large_and_small_layers",
        "wide_layer",
        "ignored_class",
        "summed_loss",
        "mean_over_sample_weights",
        "class_weights_and_auc",
        "several_inputs_outputs_and_regularizers",
        "unused_weight_with_decay_clipping_and_ema",
        "attention_with_a_schedule",
        "own_train_step_with_a_tracker",
        "own_train_step_as_a_function_with_plain_logs",
        "steps_per_epoch_and_initial_epoch",
        "early_stopping_and_plateau",
        "shuffled_dataset_with_a_validation_dataset",
        "dataset_of_unknown_length",
        "repeated_dataset",
        "padded_batches_of_text",
        "py_dataset_that_changes_each_epoch",
        "generator",
        "grain_dataset",
        "steps_to_the_end",
        "one_table_for_words_and_distances",
        "spectral_normalization",
        "clipping_by_hand",
        "teacher_that_follows_the_update",
        "metric_of_a_whole_batch",
        "layer_frozen_by_a_callback",
        "compiled_again_by_a_callback",
        "momentum_set_by_a_callback",
        "weights_of_rows_rewritten_by_a_callback",
        "two_outputs_and_a_short_last_batch",
        "gradient_of_a_vector",
        "adversarial_examples",
        "helper_that_needs_autograph",
    ],
)
def test_training_in_parts_agrees_with_keras(cases, name):
    assert assert_trains_like_keras(cases, name) == []


def test_mixed_precision_agrees_with_keras_to_its_own_rounding(cases):
    assert assert_trains_like_keras(cases, "mixed_precision", tolerance=3e-2) == []


def test_float16_overflows_no_sooner_in_parts(cases):
    keras = cases.keras
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros", dtype="mixed_float16")]
    )
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0)), "mse")
    y = np.where(np.arange(32) < 8, 2.0, 0.0)  # the first part's mean alone would be past float16

    elastrain.fit(model, np.ones((32, 1)), y, shuffle=False, verbose=0, logical_workers=4)

    assert float(model.optimizer.dynamic_scale.numpy()) == 2**15


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("dice_loss", "is not linear in a sum over the whole batch"),
        ("circle_loss", "pairs rows with rows"),
        ("small_contrastive_term_under_bfloat16", "pairs rows with rows"),
        ("two_optimizers", "reads a variable that the step has just updated"),
        ("synchronized_batch_norm", "a value of the whole batch"),
        ("generator_with_sparse_validation", "plain Keras"),
        ("batch_norm_with_one_row_a_part", "two rows in each of 4 parts"),
        ("stateful_recurrence", "needs the rows of the whole batch"),
        ("metric_that_reads_the_batch_size", "Take sizes from keras.ops.shape(x)"),
        ("step_that_counts_in_python", "changes model.traces each time"),
        ("layer_that_draws_in_python", "changes a random generator each time"),
        ("layer_that_reads_the_batch_size", "Take sizes from keras.ops.shape(x)"),
    ],
)
def test_what_cannot_be_split_keeps_its_meaning_and_says_why(cases, name, why):
    (note,) = assert_trains_like_keras(cases, name)
    assert why in note


def test_every_row_is_used_once_an_epoch_in_a_new_order(cases):
    keras = cases.keras
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    totals = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: totals.append(logs["loss"] * (batch + 1))
    )

    elastrain.fit(
        model,
        np.zeros((12, 1)),
        np.arange(12),
        batch_size=1,
        epochs=2,
        callbacks=[record],
        verbose=0,
        logical_workers=2,
    )

    first, second = (np.rint(np.diff(epoch, prepend=0)).tolist() for epoch in (totals[:12], totals[12:]))
    assert sorted(first) == sorted(second) == list(range(12))
    assert list(range(12)) != first != second


@pytest.mark.parametrize("layer", ["keras_noise", "tensorflow_noise"])
def test_each_part_of_each_step_has_its_own_draws(cases, layer):
    keras = cases.keras
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((500,)), getattr(cases, layer)(), cases.Offset()])
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: keras.ops.sum(predicted, axis=-1))

    elastrain.fit(model, np.zeros((16, 500)), np.zeros(16), batch_size=4, verbose=0, logical_workers=4)

    # Four steps, each the mean of four unit draws, add up to a spread of 1. Shared draws would give 2 or 4.
    assert model.get_weights()[0].std() == pytest.approx(1.0, abs=0.15)


def test_batch_norm_takes_one_update_a_step_and_none_from_an_empty_part(cases):
    keras = cases.keras
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(momentum=0.5)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(11, 2))

    elastrain.fit(model, x, x, batch_size=8, shuffle=False, verbose=0, logical_workers=4)

    expected = x[:8].mean(axis=0) / 4 + x[8:].mean(axis=0) / 2
    np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), expected, rtol=1e-5)
    assert np.isfinite(np.concatenate(model.get_weights())).all()
