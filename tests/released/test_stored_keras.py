"""Models that a release has saved open, and training goes on from them as one process's would."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from stored_keras import IS_KERAS_3, MODEL_FILE, keras, make_model, make_optimizer, train

import horovod.keras as hvd
import horovod.tensorflow

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = [
    pytest.mark.parametrize("release", RELEASES, ids=lambda one: one.name),
    pytest.mark.ranks(2),
]


def check_steps(model, steps):
    alone = make_model(keras.layers.BatchNormalization, make_optimizer())
    for step in range(steps[-1] + 1):
        train(alone, step, [0, 1])
    for step in steps:
        train(model, step, [hvd.rank()])
    for ours, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.only_on("tensorflow", "tf-keras")
def test_a_saved_model(release):
    check_steps(hvd.load_model(str(release / MODEL_FILE)), [1])


@pytest.mark.only_on("tensorflow")
def test_a_pickled_optimizer(release):
    assert IS_KERAS_3
    optimizer = pickle.loads((release / "keras3-optimizer.pickle").read_bytes())
    check_steps(make_model(horovod.tensorflow.SyncBatchNormalization, optimizer), [0])
