"""An ordinary MultiWorkerMirroredStrategy loop that saves on SIGTERM. It ends once a file appears."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

finish, saved = Path(sys.argv[1]), Path(os.environ["ELASTRAIN_CHECKPOINT_DIR"], "state.json")
state = json.loads(saved.read_text()) if saved.exists() else {"step": 0, "weight": 0.0}
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

strategy = tf.distribute.MultiWorkerMirroredStrategy()
warned = []
signal.signal(signal.SIGTERM, lambda *_: warned.append(True))  # only now: the strategy sets one of its own
with strategy.scope():
    weight = tf.Variable(state["weight"], dtype=tf.float64)
    optimizer_steps = tf.Variable(state["step"], dtype=tf.int64)
rows = tf.constant(np.arange(1.0, 9.0)[rank::size])


@tf.function
def train_step(votes):
    def on_replica():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weight * rows - 3 * rows) ** 2) / 8
        return tape.gradient(loss, weight), votes

    gradient, votes = (strategy.reduce("SUM", each, axis=None) for each in strategy.run(on_replica))
    weight.assign_sub(1e-5 * gradient)
    optimizer_steps.assign_add(1)
    return votes


first = int(optimizer_steps.numpy())
stop = done = 0
while not (stop or done):
    # All have to leave at the same step, so the wish to leave is summed too.
    stop, done = train_step(tf.constant([len(warned), finish.exists()], tf.float64)).numpy()
    if optimizer_steps.numpy() == first + 1:
        print(f"from step {first} on {strategy.num_replicas_in_sync}")
    time.sleep(0.01)
if rank == 0:
    state = {"step": int(optimizer_steps.numpy()), "weight": float(weight.numpy())}
    saved.write_text(json.dumps(state))
    print(json.dumps(state))
sys.exit(0 if done else 128 + signal.SIGTERM)
