"""Fits a line in a graph with a session: `horovodrun -np 2 python tensorflow_v1.py`."""

import tensorflow.compat.v1 as tf

import horovod.tensorflow as hvd

tf.disable_v2_behavior()
hvd.init()
config = tf.ConfigProto()
config.gpu_options.visible_device_list = str(hvd.local_rank())

x = tf.random_normal([32, 8], seed=hvd.rank())  # Each rank draws its own data.
weights = tf.get_variable("weights", [8, 1])
loss = tf.reduce_mean(tf.square(x @ weights - tf.reduce_sum(x, 1, keepdims=True)))
optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
joint_loss = hvd.allreduce(loss)

with tf.Session(config=config) as session:
    session.run(tf.global_variables_initializer())
    session.run(hvd.broadcast_global_variables(root_rank=0))
    losses = [session.run([step, joint_loss])[1] for _ in range(100)]
print(f"loss {losses[0]:.4f} at first, and {losses[-1]:.4f} at last")
