"""The guard that notices when the ranks' weights differ."""

import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd

pytestmark = pytest.mark.ranks(3)
MESSAGE = r"drifted apart: after step \d+, 'bias' on rank 2 differs from rank 0's \(1 of 2 tensors"


def train(steps, drifts_at, **options):
    torch.manual_seed(0)
    model = nn.Linear(2000, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    for step in range(steps):
        optimizer.zero_grad()
        model.weight.sum().mul(hvd.rank()).backward()
        optimizer.step()
        if step == drifts_at and hvd.rank() == 2:
            model.bias.data[1] = model.bias.data[1].nextafter(torch.tensor(9.0))


@pytest.mark.parametrize("options", [{}, {"op": hvd.Adasum}], ids=["Average", "Adasum"])
@pytest.mark.backends("nccl")
def test_one_bit_is_noticed_within_a_hundred_steps(options):
    with pytest.warns(RuntimeWarning, match=MESSAGE):
        train(101, 1, **options)


@pytest.mark.ranks(3, HOROVOD_DRIFT_CHECK="raise")
def test_it_can_raise_and_is_quiet_while_all_is_well():
    train(12, None)
    train(12, None, sharded=True)
    with pytest.raises(hvd.HorovodMismatchError, match=MESSAGE):
        train(12, 0)


@pytest.mark.ranks(3, HOROVOD_DRIFT_CHECK="off")
def test_it_can_be_turned_off():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(12, 0)
    assert caught == []
