"""Models without BatchNorm or randomness, each with its arguments to fit."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def _regression(rng, rows=21):
    return {"x": rng.normal(size=(rows, 5)), "y": rng.uniform(size=(rows, 1))}


def _dense(model_class=keras.Model, **options):
    inputs = keras.Input((5,))
    hidden = layers.Dense(6, activation="tanh", **options)(inputs)
    return model_class(inputs, layers.Dense(1, activation="sigmoid", **options)(hidden))


def _compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.5), loss, **options)
    return model


def _padded_tokens(rng):
    tokens = rng.integers(1, 9, size=(21, 6))
    tokens[np.arange(6) >= rng.integers(1, 7, size=(21, 1))] = 0
    return tokens


def convolutions_with_adam(rng):
    model = keras.Sequential(
        [layers.Conv2D(4, 3), layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, {
        "x": rng.normal(size=(30, 8, 8, 1)),
        "y": rng.integers(3, size=30),
        "validation_split": 0.2,
    }


def nine_rows_in_batches_of_eight(rng):
    validation = tuple(_regression(rng, 9).values())
    return _compiled(_dense(), metrics=["mae"]), _regression(rng, 9) | {"validation_data": validation}


def masked_rows_of_unlike_length(rng):
    model = keras.Sequential(
        [
            layers.Embedding(9, 4, mask_zero=True),
            layers.LSTM(4, return_sequences=True),
            layers.Dense(3, "softmax"),
        ]
    )
    arguments = {"x": _padded_tokens(rng), "y": rng.integers(3, size=(21, 6))}
    return _compiled(model, "sparse_categorical_crossentropy", metrics=["accuracy"]), arguments


class WordsAndDistances(layers.Layer):
    """One table is looked up for each row. The other is looked up once a batch, some of it several times."""

    def __init__(self, shares_one_table=False):
        super().__init__()
        self.words = layers.Embedding(9, 4)
        self.distances = self.words if shares_one_table else layers.Embedding(4, 4)

    def call(self, tokens):
        return self.words(tokens) + self.distances(tf.constant([3, 2, 1, 0, 1, 2]))

    def compute_mask(self, tokens, mask=None):
        return ops.not_equal(tokens, 0)


def masked_embeddings_with_adam_and_clipping(rng, shares_one_table=False):
    model = keras.Sequential([WordsAndDistances(shares_one_table), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.05, clipnorm=0.05), "sparse_categorical_crossentropy")
    return model, {"x": _padded_tokens(rng)[:19], "y": rng.integers(3, size=(19, 6))}


def one_table_for_words_and_distances(rng):
    return masked_embeddings_with_adam_and_clipping(rng, shares_one_table=True)


def ignored_class(rng):
    model = keras.Sequential([layers.Dense(9, "softmax")])
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
    return _compiled(model, loss), {"x": rng.normal(size=(21, 6, 2)), "y": _padded_tokens(rng)}


def summed_loss(rng):
    return _compiled(
        _dense(kernel_regularizer="l2"), keras.losses.MeanSquaredError(reduction="sum")
    ), _regression(rng)


def mean_over_sample_weights(rng):
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    model = _compiled(_dense(), loss, weighted_metrics=["mae"])
    return model, _regression(rng) | {"sample_weight": rng.uniform(0, 5, size=21)}


class Positives(keras.Metric):
    def __init__(self):
        super().__init__(name="positives")
        self.count = self.add_variable((), "zeros", dtype="int64")

    def update_state(self, y, predicted, sample_weight=None):
        self.count.assign_add(ops.sum(ops.cast(y, "int64")))

    def result(self):
        return self.count


def class_weights_and_auc(rng):
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision"), Positives()]
    arguments = {
        "x": rng.normal(size=(21, 5)),
        "y": rng.integers(2, size=21),
        "class_weight": {0: 1.0, 1: 3.0},
    }
    return _compiled(_dense(), "binary_crossentropy", metrics=metrics), arguments


def several_inputs_outputs_and_regularizers(rng):
    inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((2,), name="b")}
    frozen = layers.Dense(3, trainable=False)(inputs["a"])
    hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(
        layers.concatenate([frozen, inputs["b"]])
    )
    model = keras.Model(
        inputs, {"p": layers.Dense(1, name="p")(hidden), "q": layers.Dense(2, name="q")(hidden)}
    )
    x = {"a": rng.normal(size=(24, 5)), "b": rng.normal(size=(24, 2))}
    y = {"p": rng.normal(size=(24, 1)), "q": rng.normal(size=(24, 2))}
    return _compiled(model, {"p": "mse", "q": "mae"}, loss_weights={"p": 1.0, "q": 0.3}), {"x": x, "y": y}


class WithSpare(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)
        self.spare = self.add_weight(shape=(3,), initializer="ones")

    def call(self, inputs):
        return self.dense(inputs)


def unused_weight_with_decay_clipping_and_ema(rng):
    optimizer = keras.optimizers.AdamW(
        0.05, weight_decay=0.5, global_clipnorm=0.1, use_ema=True, ema_momentum=0.5
    )
    return _compiled(WithSpare(), optimizer=optimizer), _regression(rng)


def attention_with_a_schedule(rng):
    tokens = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(tokens)
    hidden = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(hidden, hidden))
    model = keras.Model(tokens, layers.Dense(1)(layers.GlobalAveragePooling1D()(hidden)))
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1e-4, 6))
    return _compiled(model, optimizer=optimizer), {"x": _padded_tokens(rng), "y": rng.normal(size=21)}


def large_and_small_layers(rng):
    model = keras.Sequential([layers.Dense(201, "tanh"), layers.Dense(199, "tanh"), layers.Dense(1)])
    halve = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (
            batch == 1 and model.layers[1].kernel.assign(model.layers[1].kernel / 2)
        )
    )
    return _compiled(model, optimizer=keras.optimizers.SGD(0.01)), _regression(rng) | {"callbacks": [halve]}


def wide_layer(rng):
    model = keras.Sequential([layers.Dense(1400, "tanh"), layers.Dense(1500, "tanh"), layers.Dense(1)])
    return _compiled(model, optimizer=keras.optimizers.SGD(0.01)), _regression(rng)


def mixed_precision(rng):
    optimizer = keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.1), dynamic_growth_steps=2, initial_scale=64
    )
    return _compiled(_dense(dtype="mixed_float16"), optimizer=optimizer), _regression(rng)


def _gradients(model, data):
    with tf.GradientTape() as tape:
        loss = ops.mean(ops.square(model(data[0]) - data[1]))
    return loss, tape.gradient(loss, model.trainable_weights)


class Tracking(keras.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.tracker = keras.metrics.Mean(name="error")

    def train_step(self, data):
        loss, gradients = _gradients(self, data)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.tracker.update_state(loss)
        return {"error": self.tracker.result()}


def own_train_step_with_a_tracker(rng):
    return _compiled(_dense(Tracking), None), _regression(rng)


class PlainLogs(keras.Model):
    @tf.function
    def train_step(self, data):
        loss, gradients = _gradients(self, data)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss, "twice": 2 * loss}


def own_train_step_as_a_function_with_plain_logs(rng):
    return _compiled(_dense(PlainLogs), None), _regression(rng)


def steps_per_epoch_and_initial_epoch(rng):
    validation = {"validation_data": tuple(_regression(rng).values()), "validation_freq": 2}
    return _compiled(_dense()), _regression(rng) | validation | {
        "steps_per_epoch": 2,
        "initial_epoch": 1,
        "epochs": 6,
    }


def early_stopping_and_plateau(rng):
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=1, patience=3, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau("loss", min_delta=1, patience=1),
    ]
    return _compiled(_dense()), _regression(rng) | {"callbacks": callbacks, "epochs": 9}


def _dataset(rng, rows=21):
    return tf.data.Dataset.from_tensor_slices(
        tuple(a.astype("float32") for a in _regression(rng, rows).values())
    )


def shuffled_dataset_with_a_validation_dataset(rng):
    dataset = _dataset(rng).map(lambda x, y: (2 * x, y)).cache().shuffle(21, seed=1).batch(8).prefetch(2)
    return _compiled(_dense(), metrics=["mae"]), {"x": dataset, "validation_data": _dataset(rng, 17).batch(4)}


def dataset_of_unknown_length(rng):
    dataset = _dataset(rng, 40).filter(lambda x, y: x[0] > 0).batch(8)
    return _compiled(_dense()), {"x": dataset, "epochs": 3, "class_weight": {0: 1.0, 1: 2.0}}


def repeated_dataset(rng):
    validation = {"validation_data": _dataset(rng).batch(4).repeat(), "validation_steps": 3}
    return _compiled(_dense()), {"x": _dataset(rng).repeat().batch(8), "steps_per_epoch": 4, **validation}


def padded_batches_of_text(rng):
    texts = [" ".join(rng.choice(list("abcdef"), size=rng.integers(1, 7))) for _ in range(21)]
    lookup = layers.StringLookup(vocabulary=list("abcdef"), mask_token="")
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="string"),
            lookup,
            layers.Embedding(8, 4, mask_zero=True),
            layers.GRU(3),
            layers.Dense(1),
        ]
    )
    dataset = tf.data.Dataset.from_tensor_slices((texts, rng.normal(size=21).astype("float32")))
    return _compiled(model), {"x": dataset.map(lambda text, y: (tf.strings.split(text), y)).padded_batch(8)}


class Rolling(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__(workers=2)
        self.x, self.y = x, y

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[8 * index : 8 * index + 8], self.y[8 * index : 8 * index + 8]

    def on_epoch_end(self):
        self.x, self.y = np.roll(self.x, 3, axis=0), np.roll(self.y, 3, axis=0)


def py_dataset_that_changes_each_epoch(rng):
    arguments = {
        "x": Rolling(**_regression(rng)),
        "validation_data": Rolling(**_regression(rng)),
        "shuffle": True,
    }
    return _compiled(_dense()), arguments


def _batches(rng):
    while True:
        yield tuple(_regression(rng, 8).values())


def generator(rng):
    return _compiled(_dense()), {"x": _batches(rng), "steps_per_epoch": 3}


def grain_dataset(rng):
    import grain

    rows = list(zip(*_regression(rng).values(), strict=True))
    return _compiled(_dense()), {"x": grain.MapDataset.source(rows).shuffle(1).batch(8)}


def generator_with_sparse_validation(rng):
    x, y = _regression(rng).values()
    model = _compiled(keras.Sequential([layers.Dense(1)]))
    return model, generator(rng)[1] | {"validation_data": (tf.sparse.from_dense(x.astype("float32")), y)}


def steps_to_the_end(rng):
    return _compiled(_dense()), {"x": _dataset(rng).batch(8), "steps_per_epoch": -1}


class Freezing(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.model.layers[1].trainable = False


def layer_frozen_by_a_callback(rng):
    return _compiled(_dense(), optimizer="sgd"), _regression(rng) | {"callbacks": [Freezing()]}


class Unfreezing(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[1].trainable = True
            self.model.compile(keras.optimizers.Adam(0.01), "mse")
            self.model.make_train_function(force=True)


def compiled_again_by_a_callback(rng):
    model = _dense()
    model.layers[1].trainable = False
    arguments = {"callbacks": [Unfreezing()], "validation_split": 0.2, "epochs": 3}
    return _compiled(model), _regression(rng) | arguments


def batch_norm_with_one_row_a_part(rng):
    model = keras.Sequential([layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)])
    return _compiled(model), _regression(rng, 20) | {"batch_size": 4}


def dice_loss(rng):
    return _compiled(_dense(), "dice"), _regression(rng)


def circle_loss(rng):
    model = keras.Sequential([layers.Dense(3), layers.UnitNormalization()])
    arguments = {"x": rng.normal(size=(16, 5)), "y": rng.integers(2, size=16), "epochs": 1}
    return _compiled(model, keras.losses.Circle(gamma=2.0)), arguments


class Adversaries(keras.Model):
    def train_step(self, data):
        for layer, optimizer in zip(self.layers[1:], self.optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.square(self(data[0]) - data[1]))
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return {"loss": loss}


def two_optimizers(rng):
    model = _compiled(_dense(Adversaries), None)
    model.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)]
    return model, _regression(rng)


def spectral_normalization(rng):
    return _compiled(keras.Sequential([layers.SpectralNormalization(layers.Dense(1))])), _regression(rng)


class Clipping(keras.Model):
    def train_step(self, data):
        loss, gradients = _gradients(self, data)
        self.optimizer.apply([tf.clip_by_norm(each, 100.0) for each in gradients], self.trainable_weights)
        return {"loss": loss}


def clipping_by_hand(rng):
    return _compiled(_dense(Clipping), None), _regression(rng)


class WithTeacher(keras.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = self.add_weight(shape=(5, 6), initializer="zeros", trainable=False)

    def train_step(self, data):
        logs = super().train_step(data)
        self.teacher.assign(0.5 * self.teacher + 0.5 * self.layers[1].kernel)
        return logs


def teacher_that_follows_the_update(rng):
    return _compiled(_dense(WithTeacher)), _regression(rng)


def metric_of_a_whole_batch(rng):
    def spread(y, predicted):
        return ops.std(predicted)

    return _compiled(_dense(), metrics=[spread]), _regression(rng)


def stateful_recurrence(rng):
    model = keras.Sequential([keras.Input(batch_shape=(8, 3, 2)), layers.SimpleRNN(1, stateful=True)])
    return _compiled(model), {"x": rng.normal(size=(24, 3, 2)), "y": rng.normal(size=(24, 1))}


class Offset(layers.Layer):
    """Its gradient is its input, so after SGD at rate 1 its weight is the sum of what it was given."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[1:], initializer="zeros")

    def call(self, inputs):
        return inputs * self.scale


def keras_noise():
    return layers.GaussianNoise(1.0)


def tensorflow_noise():
    return layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=lambda shape: shape)


def _with_layers(rng, *middle, optimizer="adam", rows=19):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(6, "tanh"), *middle, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model, {"x": rng.normal(size=(rows, 5)).astype("f"), "y": rng.normal(size=(rows, 1)).astype("f")}


def momentum_set_by_a_callback(rng):
    model, arguments = _with_layers(rng, optimizer=keras.optimizers.SGD(0.05))
    set_it = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: setattr(model.optimizer, "momentum", 0.9)
    )
    return model, arguments | {"callbacks": [set_it]}


def weights_of_rows_rewritten_by_a_callback(rng):
    (model, arguments), weights = _with_layers(rng), np.ones(19, "float32")

    def reweigh(epoch, logs):
        weights[:] = np.arange(19) % (epoch + 2)

    callback = keras.callbacks.LambdaCallback(on_epoch_end=reweigh)
    return model, arguments | {"sample_weight": weights, "callbacks": [callback], "epochs": 3}


def two_outputs_and_a_short_last_batch(rng):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile("sgd", ["mse", "mae"], metrics=[[], ["mae"]])
    x, a, b = (rng.normal(size=(35, width)).astype("f") for width in (2, 1, 1))
    dataset = tf.data.Dataset.from_tensor_slices((x, (a, b))).batch(16)
    return model, {"x": dataset, "batch_size": None, "validation_data": dataset.unbatch().batch(8)}


class WithItsOwnGradient(keras.Sequential):
    is_adversarial = False

    def train_step(self, data):
        x, y = data
        if self.is_adversarial:
            with tf.GradientTape() as tape:
                tape.watch(x)
                errors = tf.square(self(x) - y)
            x += 0.1 * tf.sign(tape.gradient(errors, x))
        with tf.GradientTape() as tape:
            errors = tf.square(self(x) - y)
        self.optimizer.apply(tape.gradient(errors, self.trainable_weights), self.trainable_weights)
        return {"error": tf.reduce_mean(errors)}


def gradient_of_a_vector(rng):
    model = WithItsOwnGradient([keras.Input((5,)), layers.Dense(3, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01))
    return model, _with_layers(rng)[1]


def adversarial_examples(rng):
    model, arguments = gradient_of_a_vector(rng)
    model.is_adversarial = True
    return model, arguments


class Contrasting(layers.Layer):
    def __init__(self):
        super().__init__(dtype="mixed_bfloat16")
        self.head = layers.Dense(3, dtype="mixed_bfloat16")

    def call(self, inputs):
        side = tf.cast(self.head(inputs), "float32")
        self.add_loss(0.002 * tf.reduce_mean(tf.reduce_logsumexp(side @ tf.transpose(side), axis=1)))
        return inputs


def small_contrastive_term_under_bfloat16(rng):
    return _with_layers(rng, Contrasting())


def synchronized_batch_norm(rng):
    return _with_layers(rng, layers.BatchNormalization(synchronized=True), optimizer="sgd")


def layer_that_reads_the_batch_size(rng):
    flatten = layers.Lambda(lambda h: tf.reshape(h, [h.shape[0] * 2, 3])[::2], output_shape=(3,))
    model, arguments = _with_layers(rng, flatten)
    dataset = tf.data.Dataset.from_tensor_slices((arguments["x"], arguments["y"])).batch(
        8, drop_remainder=True
    )
    return model, {"x": dataset, "batch_size": None}


def metric_that_reads_the_batch_size(rng):
    model, arguments = _with_layers(rng, rows=16)
    model.compile(
        "sgd", "mse", metrics=["mae", lambda y, predicted: tf.reduce_sum(y - predicted) / y.shape[0]]
    )
    return model, arguments


def helper_that_needs_autograph(rng):
    @tf.function
    def at_least_one(number):
        if number < 1:
            return tf.ones_like(number)
        return number

    class Scaled(layers.Dense):
        def call(self, inputs):
            return super().call(inputs) * at_least_one(tf.reduce_sum(self.kernel))

    return _with_layers(rng, Scaled(3))


def step_that_counts_in_python(rng):
    class Counting(keras.Sequential):
        def call(self, inputs):
            self.traces += 1
            return super().call(inputs) * self.traces

    model = Counting([keras.Input((5,)), layers.Dense(1)])
    model.traces = 0
    model.compile(keras.optimizers.SGD(0.001), "mse")
    return model, _with_layers(rng)[1]


def layer_that_draws_in_python(rng):
    return _with_layers(rng, layers.Lambda(lambda h: h * np.random.uniform()))
