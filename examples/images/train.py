"""A CNN on JPEG files, which tf.data decodes and augments. Its input costs more than its step.

python make_images.py
elastrain run --data-workers 0..2 -- python train.py
"""

import argparse

import keras
import tensorflow as tf
from keras import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="digits")
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

training, validation = keras.utils.image_dataset_from_directory(
    args.folder, image_size=(64, 64), batch_size=None, validation_split=0.2, subset="both", seed=0
)
move = keras.Sequential([layers.RandomRotation(0.03), layers.RandomZoom(0.1)])


def augment(image, label):
    image = tf.image.random_brightness(tf.image.random_hue(image, 0.5), 20)
    return move(image, training=True), label


def shrink(image, label):
    return tf.image.resize(image, (16, 16), antialias=True) / 255, label


training = training.map(augment, tf.data.AUTOTUNE).map(shrink).batch(32).prefetch(tf.data.AUTOTUNE)
validation = validation.map(shrink).batch(32)

model = keras.Sequential(
    [
        keras.Input((16, 16, 3)),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(training, validation_data=validation, epochs=args.epochs, verbose=2).history

print("Validation accuracy:", history["val_accuracy"][-1])
model.save("digits.keras")
