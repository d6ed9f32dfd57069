"""One rank of one contender on TensorFlow. It also runs on Horovod 0.28.1's Python 3.9."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf
from worker import serve
from workloads import resnet50_sizes

BATCH = 16


class Resnet50:
    """A function that sums each of the gradient tensors by an op of its own."""

    def __init__(self, hvd: Any) -> None:
        self._hvd = hvd
        sizes = enumerate(resnet50_sizes())
        self._patterns = [((np.arange(n) + i) % 251 + 1).astype("f4") for i, n in sizes]
        self._tensors = [tf.constant(pattern * (hvd.rank() + 1)) for pattern in self._patterns]
        self._call = tf.function(lambda tensors: [hvd.allreduce(t, op=hvd.Sum) for t in tensors])

    def sample(self) -> float:
        self._hvd.allreduce(tf.zeros(1))
        start = time.perf_counter()
        sums = self._call(self._tensors)
        elapsed = time.perf_counter() - start
        for index, pattern in enumerate(self._patterns):
            if not np.array_equal(sums[index], 3 * pattern):
                raise AssertionError(f"tensor {index} has a wrong sum")
        return elapsed

    def fingerprint(self) -> float:
        return 0


class Fit:
    """Steps of `fit` on `train-mlp`'s model, checked against one process on the joint batch."""

    _STEPS = 4

    def __init__(self, rank: int, wrap: Any, strategy: Any, exchanges: bool) -> None:
        self._exchanges = exchanges
        x, y = np.random.default_rng(0).normal(size=(2, 2 * BATCH, 1024)).astype("f4")
        own = slice(rank * BATCH, (rank + 1) * BATCH)
        with strategy.scope() if strategy else contextlib.nullcontext():
            self._model = self._make(wrap)
        self._data = tf.data.Dataset.from_tensors((x[own], y[own])).repeat()
        if strategy:
            data = self._data
            self._data = strategy.distribute_datasets_from_function(lambda _: data)

        reference = self._make(lambda optimizer: optimizer)
        joint = slice(None) if exchanges else own
        reference.train_on_batch(x[joint], y[joint])
        self._model.fit(self._data, steps_per_epoch=1, verbose=0)
        expected, found = (model.get_weights()[-1] for model in (reference, self._model))
        if not np.linalg.norm(found - expected) <= 0.01 * np.linalg.norm(expected):
            raise AssertionError("the last layer has taken a wrong step")

    @staticmethod
    def _make(wrap: Any) -> Any:
        starts = [tf.keras.initializers.HeNormal(seed) for seed in range(1, 13)]
        layers = [tf.keras.layers.Dense(1024, "relu", kernel_initializer=one) for one in starts]
        model = tf.keras.Sequential([tf.keras.Input((1024,)), *layers])
        model.compile(wrap(tf.keras.optimizers.SGD(0.01)), "mse")
        return model

    def sample(self) -> float:
        ends = []
        clock = tf.keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        self._model.fit(self._data, steps_per_epoch=1 + self._STEPS, verbose=0, callbacks=[clock])
        return float(ends[-1] - ends[0]) / self._STEPS

    def fingerprint(self) -> float:
        return float(self._model.get_weights()[-1].sum()) if self._exchanges else 0


def mirrored_strategy(rank: int) -> Any:
    """The ranks tell each other their ports through files."""
    folder = os.environ["BENCHMARK_FOLDER"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.symlink(f"127.0.0.1:{free.getsockname()[1]}", f"{folder}/port{rank}")
    while not os.path.islink(f"{folder}/port{1 - rank}"):
        time.sleep(0.01)
    workers = [os.readlink(f"{folder}/port{number}") for number in range(2)]
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if sys.argv[1] == "Horovod":
        import horovod.tensorflow as hvd
        from horovod.tensorflow.keras import DistributedOptimizer

        hvd.init()
        serve(
            lambda name: (
                Resnet50(hvd)
                if name == "resnet50"
                else Fit(hvd.rank(), DistributedOptimizer, None, True)
            )
        )
        return
    rank = int(os.environ["HOROVOD_RANK"])
    strategy = mirrored_strategy(rank) if sys.argv[1] == "Mirrored" else None
    serve(lambda _: Fit(rank, lambda optimizer: optimizer, strategy, strategy is not None))


if __name__ == "__main__":
    main()
