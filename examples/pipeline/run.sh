#!/bin/sh
# Prepare, five folds side by side, then train on all and evaluate. All four stages are queued at once.
set -eu
cd "$(dirname "$0")"

data=$(elastrain submit --gpus 0 --tag digits -- python prepare.py)
folds=$(elastrain submit --tag digits --input train.npz="job:$data/train.npz" --sweep fold=0..4 -- python fold.py)
model=$(elastrain submit --tag digits --input train.npz="job:$data/train.npz" --input folds="all:$folds" -- python train.py)
score=$(elastrain submit --gpus 0 --tag digits \
  --input test.npz="job:$data/test.npz" --input model.joblib="job:$model/model.joblib" -- python evaluate.py)

elastrain wait "$score"
elastrain logs "$score"
