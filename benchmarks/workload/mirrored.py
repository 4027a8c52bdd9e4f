"""mirrored.py MODEL TIMES_FILE STEPS: the same training as a MultiWorkerMirroredStrategy loop."""

import os
import sys
import time

import keras
import models
import tensorflow as tf

name, times_file, steps = sys.argv[1:]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = models.build(name)
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)


def own_rows(context: tf.distribute.InputContext) -> tf.data.Dataset:
    rows = tf.data.Dataset.from_tensor_slices(models.data())
    rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id).cache().repeat()
    return rows.batch(context.get_per_replica_batch_size(models.BATCH), drop_remainder=True).prefetch(2)


def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
        loss = tf.reduce_sum(losses) / models.BATCH
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function
def step(batches: tf.distribute.DistributedIterator) -> tf.Tensor:
    return strategy.reduce("sum", strategy.run(replica_step, next(batches)), axis=None)


batches = iter(strategy.distribute_datasets_from_function(own_rows))
for _ in range(int(steps)):
    step(batches).numpy()
    if os.environ["RANK"] == "0":
        with open(times_file, "a") as file:
            print(time.time(), file=file)
