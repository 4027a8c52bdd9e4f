"""A small transformer that tells which of four standard-library modules a line of Python comes from.

elastrain run --workers 1..4 -- python train.py
"""

import argparse
import inspect
import mailbox
import tarfile

import keras
import tensorflow as tf
from keras import layers
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=15)
epochs = parser.parse_args().epochs

modules = [argparse, inspect, mailbox, tarfile]
examples = sorted(
    {
        (line.strip(), label)
        for label, module in enumerate(modules)
        for line in inspect.getsource(module).splitlines()
        if len(line.split()) > 3
    }
)
training, test = train_test_split(examples, test_size=0.15)

LENGTH, WORDS, WIDTH = 24, 4000, 32
vectorize = layers.TextVectorization(
    WORDS, standardize=lambda text: tf.strings.regex_replace(text, r"[\W_]", " ")
)
vectorize.adapt([line for line, _ in training])


def batches(rows, shuffle=False):
    dataset = tf.data.Dataset.from_tensor_slices(([line for line, _ in rows], [label for _, label in rows]))
    dataset = dataset.map(lambda line, label: (vectorize(line)[:LENGTH], label)).cache()
    return (dataset.shuffle(len(rows)) if shuffle else dataset).padded_batch(64).prefetch(2)


class WordsAndPlaces(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(WORDS, WIDTH)
        self.places = layers.Embedding(LENGTH, WIDTH)

    def call(self, tokens):
        return self.words(tokens) + self.places(tf.range(tf.shape(tokens)[1]))

    def compute_mask(self, tokens, mask=None):
        return keras.ops.not_equal(tokens, 0)


tokens = keras.Input((None,), dtype="int64")
x = WordsAndPlaces()(tokens)
x = layers.LayerNormalization()(layers.add([x, layers.MultiHeadAttention(2, WIDTH // 2, dropout=0.1)(x, x)]))
x = layers.LayerNormalization()(layers.add([x, layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "gelu")(x))]))
x = layers.Dropout(0.2)(layers.GlobalAveragePooling1D()(x))
model = keras.Model(tokens, layers.Dense(len(modules), "softmax")(x))

model.compile(
    keras.optimizers.AdamW(3e-3, clipnorm=1.0), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
model.fit(batches(training, shuffle=True), epochs=epochs, verbose=2)
print("Test accuracy:", model.evaluate(batches(test), verbose=0)[1])
model.save_weights("transformer.weights.h5")
