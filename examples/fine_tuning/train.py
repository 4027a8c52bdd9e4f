"""Two calls to fit on scikit-learn's digits: train a CNN, reload its best weights, and fine-tune its head.

elastrain run --workers 1..4 -- python train.py
"""

import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.images[..., None] / 16, digits.target, test_size=0.2)

base = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, padding="same"),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
    ]
)
model = keras.Sequential([base, layers.Dropout(0.3), layers.Dense(10, activation="softmax")])

model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
model.fit(x, y, batch_size=64, epochs=15, validation_split=0.1, callbacks=[best], verbose=2)

model.load_weights("best.weights.h5")
base.trainable = False
model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=64, epochs=5, verbose=2)

print("Test accuracy:", model.evaluate(x_test, y_test, verbose=0)[1])
model.save("digits.keras")
