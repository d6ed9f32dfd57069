"""Shared by the tests of TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
from horovod.tensorflow import _library

HAS_XLA = _library.VERSION >= (2, 19)
MODES = ["eager", "function", "session", *["xla"] * HAS_XLA]
in_every_mode = pytest.mark.parametrize("mode", MODES)


def evaluate(mode, function):
    """What `function()` gives, as NumPy's arrays."""
    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            results = function()
            session.run(tf.compat.v1.global_variables_initializer())
            return session.run(results)
    if mode != "eager":
        function = tf.function(function, jit_compile=mode == "xla", autograph=False)
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), function())


def everyones(shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that sums and products are exact in every type."""
    low = 0 if np.dtype(dtype).kind in "bu" else -2
    return np.random.default_rng(seed).integers(low, 3, (hvd.size(), *shape)).astype(dtype)


def assert_equal(actual, expected):
    for one, other in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)
