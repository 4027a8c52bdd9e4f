"""Trains a small Gluon model on scikit-learn's handwritten digits."""

import argparse
import importlib.util
import os
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["mlp", "lenet"])
parser.add_argument("--learning-rate", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

# The data come with the node's scikit-learn, which is not imported: it needs a newer NumPy than MXNet allows.
sklearn_folder = Path(importlib.util.find_spec("sklearn").origin).parent
rows = np.loadtxt(sklearn_folder / "datasets/data/digits.csv.gz", delimiter=",", dtype="float32")
np.random.default_rng(0).shuffle(rows)
images, labels = rows[:, :-1].reshape(-1, 1, 8, 8) / 16, rows[:, -1]
training = gluon.data.DataLoader(gluon.data.ArrayDataset(images[300:], labels[300:]), 64, shuffle=True)

mx.random.seed(0)
device = mx.gpu() if mx.context.num_gpus() else mx.cpu()
model = nn.HybridSequential()
if args.model == "lenet":
    model.add(nn.Conv2D(16, 3, padding=1, activation="relu"), nn.MaxPool2D())
    model.add(nn.Conv2D(32, 3, padding=1, activation="relu"), nn.MaxPool2D())
model.add(nn.Dense(64, activation="relu"), nn.Dense(10))
model.initialize(mx.init.Xavier(), ctx=device)
model.hybridize()
trainer = gluon.Trainer(model.collect_params(), "adam", {"learning_rate": args.learning_rate})
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()

print(f"MXNet {mx.__version__} with NumPy {np.__version__}, on {device}")
for epoch in range(1, args.epochs + 1):
    for batch, answers in training:
        with autograd.record():
            loss = cross_entropy(model(batch.as_in_context(device)), answers.as_in_context(device))
        loss.backward()
        trainer.step(len(batch))
    print(f"Epoch {epoch}: loss {loss.mean().asscalar():.4f}")

guesses = model(mx.nd.array(images[:300], ctx=device)).argmax(axis=1).asnumpy()
print(f"Test accuracy: {(guesses == labels[:300]).mean():.3f}")
model.save_parameters(os.path.join(os.getenv("ELASTRAIN_OUTPUT_DIR", "."), f"{args.model}.params"))
