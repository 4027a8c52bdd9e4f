"""Scores the model on the digits that it has never seen."""

import joblib
import numpy as np

import elastrain

data = np.load("test.npz")
accuracy = joblib.load("model.joblib").score(data["x"], data["y"])
elastrain.report(test_accuracy=accuracy)
print(f"Test accuracy: {accuracy:.3f}")
