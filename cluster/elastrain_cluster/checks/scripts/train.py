"""A few steps of a small CNN, whose kernels are the ones that differ from run to run unless told not to."""

import keras
import numpy as np

if __name__ == "__main__":
    layers = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(), keras.layers.MaxPooling2D()]
    model = keras.Sequential(
        [*layers, keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    model.fit(np.random.normal(size=(256, 16, 16, 3)), np.random.normal(size=256), epochs=2, verbose=0)
