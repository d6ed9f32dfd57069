"""Files that a release has stored open, and training goes on from them as one process's would."""

import pickle
from pathlib import Path

import pytest
import torch
from stored_torch import STEPS, make_model, make_optimizer, train

import horovod.torch as hvd

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda one: one.name)


def check_next_step(model, optimizer):
    alone = make_model(torch.nn.BatchNorm1d)
    plain = make_optimizer(alone)
    train(alone, plain, range(STEPS), [0, 1])
    train(alone, plain, [STEPS], range(hvd.size()))
    train(model, optimizer, [STEPS], [hvd.rank()])
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.on_cpu
@pytest.mark.parametrize("name", ["optimizer", "sharded"])
def test_a_pickled_optimizer_and_sync_batch_norm(release, name):
    model, optimizer = pickle.loads((release / f"{name}.pickle").read_bytes())
    assert isinstance(model[1], hvd.SyncBatchNorm)
    assert hasattr(optimizer, "consolidate_state_dict") == (name == "sharded")
    check_next_step(model, optimizer)


@pytest.mark.ranks(3)
@pytest.mark.on_cpu
def test_a_sharded_checkpoint_at_another_size(release):
    checkpoint = torch.load(release / "sharded.pt")
    model = make_model()
    optimizer = hvd.DistributedOptimizer(make_optimizer(model), sharded=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    check_next_step(model, optimizer)
