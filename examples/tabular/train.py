"""Named columns, class weights and early stopping, on scikit-learn's breast cancer table.

elastrain run --workers 1..4 -- python train.py
"""

import argparse

import keras
from keras import layers
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=200)
epochs = parser.parse_args().epochs

table, labels = load_breast_cancer(return_X_y=True, as_frame=True)
rows, test_rows, y, y_test = train_test_split(table, labels, test_size=0.2, stratify=labels)


def columns(frame):
    return {group: frame.filter(like=group).to_numpy("float32") for group in ("mean", "error", "worst")}


inputs, scaled = {}, []
for group, values in columns(rows).items():
    inputs[group] = keras.Input(values.shape[1:], name=group)
    normalize = layers.Normalization()
    normalize.adapt(values)
    scaled.append(normalize(inputs[group]))
hidden = layers.Dropout(0.3)(layers.Dense(32, "relu", kernel_regularizer="l2")(layers.concatenate(scaled)))
model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))

model.compile(
    keras.optimizers.Adam(3e-3), "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")]
)
model.fit(
    columns(rows),
    y,
    epochs=epochs,
    validation_split=0.2,
    class_weight={0: 1.7, 1: 1.0},
    callbacks=[keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)],
    verbose=2,
)
print("Test accuracy:", model.evaluate(columns(test_rows), y_test, verbose=0)[1])
model.save("tabular.keras")
