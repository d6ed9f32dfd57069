"""Fits a line with a gradient tape: `horovodrun -np 2 python tensorflow_tape.py`."""

import tensorflow as tf

import horovod.tensorflow as hvd

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

tf.random.set_seed(hvd.rank())  # Each rank draws its own data.
weights = tf.Variable(tf.random.normal([8, 1]))
hvd.broadcast_variables([weights], root_rank=0)


@tf.function
def step() -> tf.Tensor:
    x = tf.random.normal([32, 8])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(x @ weights - tf.reduce_sum(x, 1, keepdims=True)))
    weights.assign_sub(0.1 * hvd.DistributedGradientTape(tape).gradient(loss, weights))
    return hvd.allreduce(loss)


losses = [step() for _ in range(100)]
print(f"loss {losses[0]:.4f} at first, and {losses[-1]:.4f} at last")
