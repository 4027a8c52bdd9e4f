"""Splits scikit-learn's digits into train.npz and test.npz."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)
np.savez("train.npz", x=x_train, y=y_train)
np.savez("test.npz", x=x_test, y=y_test)
