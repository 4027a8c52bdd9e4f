"""Trains on all the data, with the strength that did best over the folds."""

import json
from pathlib import Path

import joblib
import numpy as np
from sklearn.linear_model import LogisticRegression

folds = [json.loads(path.read_text()) for path in Path("folds").glob("*/scores.json")]
best = max(folds[0], key=lambda c: np.mean([scores[c] for scores in folds]))
print(f"C = {best} did best over {len(folds)} folds.")

data = np.load("train.npz")
joblib.dump(LogisticRegression(C=float(best), max_iter=1000).fit(data["x"], data["y"]), "model.joblib")
