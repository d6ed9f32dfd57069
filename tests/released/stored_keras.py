"""What Keras users store. For a release: `horovodrun -np 2 python stored_keras.py FOLDER`.

Run it on Keras 3, and with TF_USE_LEGACY_KERAS=1.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import horovod.keras as hvd
import horovod.tensorflow
from horovod.keras._flavour import IS_KERAS_3, keras

MODEL_FILE = "keras3.keras" if IS_KERAS_3 else "keras2.h5"


def make_model(norm, optimizer):
    start = keras.initializers.Constant(np.sin(np.arange(12.0)).reshape(3, 4).tolist())
    dense = keras.layers.Dense(4, use_bias=False, kernel_initializer=start)
    model = keras.Sequential([keras.Input((3,)), dense, norm()])
    model.compile(optimizer, "mse")
    return model


def make_optimizer():
    return keras.optimizers.SGD(0.1, momentum=0.5)


def train(model, step, ranks):
    """On the batches of these ranks, joined into one."""
    x = np.concatenate([np.cos(np.arange(12.0) + step + 7 * rank).reshape(4, 3) for rank in ranks])
    model.train_on_batch(x, np.tile(x[:, :1] ** 2, 4))


def store(folder):
    hvd.init()
    optimizer = hvd.DistributedOptimizer(make_optimizer())
    model = make_model(horovod.tensorflow.SyncBatchNormalization, optimizer)
    train(model, 0, [hvd.rank()])
    if hvd.rank() == 0:
        model.save(folder / MODEL_FILE)
        if IS_KERAS_3:
            unused = hvd.DistributedOptimizer(make_optimizer())
            (folder / "keras3-optimizer.pickle").write_bytes(pickle.dumps(unused))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
