"""The statistics of SyncBatchNormalization on every Keras, against NumPy on the joint batch."""

import numpy as np
import pytest

import horovod.keras as hvd
from horovod.keras._flavour import FRAMEWORK, backend

pytestmark = [pytest.mark.ranks(3), pytest.mark.only_on("tensorflow", "tf-keras", "keras-torch")]


def test_a_large_mean_does_not_swamp_a_tiny_variance():
    values = np.random.default_rng(0).normal(1e8, 1e-2, (9, 4, 2))
    mask = np.arange(36).reshape(9, 4) % 5 != 0
    share = [slice(0), slice(2), slice(2, None)][hvd.rank()]
    framework = __import__(FRAMEWORK)
    convert = framework.tensor if FRAMEWORK == "torch" else framework.constant
    mean, variance = backend.moments(convert(values[share]), [0, 1], convert(mask[share]))
    np.testing.assert_allclose(mean.numpy().ravel(), values[mask].mean(0), rtol=1e-14)
    np.testing.assert_allclose(variance.numpy().ravel(), values[mask].var(0), rtol=1e-4)


@pytest.mark.wide
@pytest.mark.only_on("tensorflow")
def test_the_moments_and_their_gradient_under_xla():
    import tensorflow as tf
    from tf_support import MODES, evaluate

    values = np.random.default_rng(0).normal(size=(3, 4, 2))

    def variance_and_gradient():
        own = tf.constant(values[hvd.rank()])
        with tf.GradientTape() as tape:
            tape.watch(own)
            _, variance = backend.moments(own, [0], None)
        return variance[0], tape.gradient(variance, own)

    variance, gradient = evaluate(MODES[-1], variance_and_gradient)
    np.testing.assert_allclose(variance, values.var((0, 1)))
    np.testing.assert_allclose(gradient, 3 * 2 * (values[hvd.rank()] - values.mean((0, 1))) / 12)
