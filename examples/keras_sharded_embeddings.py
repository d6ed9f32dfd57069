"""A recommender whose table is split over the ranks.

Run it as `horovodrun -np 2 python keras_sharded_embeddings.py`. Its loss is the same on 1, 2, 3 or
4 ranks.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import horovod.tensorflow.keras as hvd
from horovod.tensorflow import alltoall

ITEMS, WIDTH, BATCH = 1000, 8, 240


class ShardedEmbedding(keras.layers.Layer):  # type: ignore[misc]
    """Item i's row is on rank i % size."""

    def build(self, input_shape: Any) -> None:
        own = np.arange(hvd.rank(), ITEMS, hvd.size())
        start = 0.1 * np.sin(np.outer(own, np.arange(1, WIDTH + 1)))
        self.rows = self.add_weight(shape=start.shape, initializer="zeros", name="rows")
        self.rows.assign(start)

    def call(self, ids: Any) -> Any:
        owners = ids % hvd.size()
        order = tf.argsort(owners, stable=True)
        counts = tf.math.bincount(owners, minlength=hvd.size())
        wanted, counts = alltoall(tf.gather(ids, order), counts)
        rows, _ = alltoall(tf.gather(self.rows, wanted // hvd.size()), counts)
        return tf.gather(rows, tf.math.invert_permutation(order))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return *input_shape, WIDTH


hvd.init()
keras.utils.set_random_seed(hvd.rank())
table = ShardedEmbedding()
model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(0.02, global_clipnorm=0.1)
optimizer = hvd.PartialDistributedOptimizer(optimizer, local_layers=[table])
model.compile(optimizer, "mse", jit_compile=False)  # XLA cannot run an alltoall with splits.
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=table.weights),
    hvd.callbacks.MetricAverageCallback(),
]

items = np.random.default_rng(0).integers(0, ITEMS, 20 * BATCH, "int32")[hvd.rank() :: hvd.size()]
options = {"epochs": 3, "shuffle": False, "callbacks": callbacks, "verbose": 0}
losses = model.fit(items, np.cos(items), BATCH // hvd.size(), **options).history["loss"]
print(f"the loss went from {losses[0]:.5f} to {losses[-1]:.5f}")
