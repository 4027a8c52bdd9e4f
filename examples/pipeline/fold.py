"""Scores some strengths of regularisation on one fold of five."""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import elastrain

parser = argparse.ArgumentParser()
parser.add_argument("--fold", type=int, required=True)
data = np.load("train.npz")
x, y = data["x"], data["y"]
held_out = np.arange(len(y)) % 5 == parser.parse_args().fold

scores = {}
for c in (0.1, 1, 10, 100):
    model = LogisticRegression(C=c, max_iter=1000).fit(x[~held_out], y[~held_out])
    scores[c] = model.score(x[held_out], y[held_out])
    elastrain.report(c=c, val_accuracy=scores[c])
Path("scores.json").write_text(json.dumps(scores))
