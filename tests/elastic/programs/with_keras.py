"""The workers of `test_fit`."""

import os

import numpy as np

import horovod.keras as hvd
from elastic.worker import WORKER, die
from faults.rank import say
from horovod.keras._flavour import keras


def _make(wrap):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(wrap(keras.optimizers.Adam(0.01)), "mse")
    return model


def fit():
    hvd.init()
    say("ready", os.getpid())
    model = _make(lambda optimizer: hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2))
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, steps=0, first=model.get_weights())
    x = np.ones((6, 2), "float32")  # The same on every rank and in every batch.

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            state.steps += 1
            if WORKER == 0 and state.steps == 9:
                die()

    callbacks = [
        Watch(),
        hvd.elastic.CommitStateCallback(state, 2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def train(state):
        say("entered", [state.steps, hvd.rank(), hvd.size(), state.epoch, state.batch])
        model.fit(x, x[:, :1], batch_size=1, epochs=3 - state.epoch, verbose=0, callbacks=callbacks)

    train(state)
    hvd.check_replicas(model)
    alone = _make(lambda optimizer: optimizer)
    alone.set_weights(state.first)
    for _ in range(9):  # Two passes add up to twice the gradient.
        alone.train_on_batch(x[:1], x[:1, :1], sample_weight=np.array([2.0]))
    np.testing.assert_allclose(model.get_weights()[0], alone.get_weights()[0], rtol=1e-4)
    say("ended", state.steps, state.epoch, state.batch)
