"""Trains a dynamic embedding that is sharded by alltoall, and the same model in one process."""

import sys

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding as de

import horovod.tensorflow.keras as hvd

KEYS, STEPS, BATCH = 30, 5, 4


def train(name, embedding, optimizer, ranks, callbacks=(), weight=1.0):
    keys = tf.keras.Input((1,), dtype=tf.int64)
    start = tf.keras.initializers.Constant(0.25)
    table = embedding(embedding_size=2, initializer=start, devices=["CPU:0"], name=name)
    head = tf.keras.layers.Dense(1, kernel_initializer=start)
    model = tf.keras.Model(keys, head(tf.reshape(table(keys), [-1, 2])))
    model.compile(optimizer, "mse", loss_weights=[weight])
    random = np.random.default_rng(0)
    x = np.stack([random.choice(KEYS, (hvd.size(), BATCH), replace=False) for _ in range(STEPS)])
    x = x[:, ranks].reshape(-1, 1)
    options = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    model.fit(x, np.cos(x), BATCH * len(ranks), **options)
    return model(np.arange(KEYS)[:, None]).numpy().ravel()


def main(way):
    hvd.init()
    kind = tf.keras.optimizers.legacy.Adagrad
    sharded, whole = de.keras.layers.HvdAllToAllEmbedding, de.keras.layers.BasicEmbedding
    callbacks = [de.keras.callbacks.DEHvdBroadcastGlobalVariablesCallback(0)]
    if way == "wrapped":
        optimizer, weight = de.DynamicEmbeddingOptimizer(hvd.DistributedOptimizer(kind(0.1))), 1
    else:  # Its own reduction is a sum.
        optimizer, weight = de.DynamicEmbeddingOptimizer(kind(0.1), synchronous=True), hvd.size()
    found = train("sharded", sharded, optimizer, [hvd.rank()], callbacks)
    assert len(set(hvd.allgather_object(found.tobytes()))) == 1, "the ranks' models differ"
    plain = de.DynamicEmbeddingOptimizer(kind(0.1))
    expected = train("whole", whole, plain, list(range(hvd.size())), weight=weight)
    print("largest difference:", np.abs(found - expected).max(), "of", np.ptp(expected))


if __name__ == "__main__":
    main(sys.argv[1])
