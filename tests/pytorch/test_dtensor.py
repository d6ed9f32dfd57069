"""Tensor parallelism within groups of ranks, and the optimizer across them."""

import pytest
import torch
import torch.distributed as dist
from joint import Run, batch
from support import needs_torch
from torch import nn

import horovod.torch as hvd

pytestmark = [
    pytest.mark.ranks(4),
    pytest.mark.on_cpu,
    pytest.mark.wide,
    needs_torch(2, 5, "DTensor"),
]


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def parallel_model():
    from torch.distributed.tensor import parallel

    dist.init_process_group("horovod")
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(make_model(), mesh["tensor"], plan)


def train(model, optimizer, ranks):
    for step in range(11):  # The drift check compares the shards too.
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for rank in ranks:
            x, y = batch(rank, step)
            (model(x) - y).square().mean().backward()
        optimizer.step()


@pytest.mark.ranks(4, HOROVOD_DRIFT_CHECK="raise", HOROVOD_BUCKET_BYTES=64)
def test_shards_train_like_one_process():
    sets = [hvd.add_process_set([0, 2]), hvd.add_process_set([1, 3])]
    try:
        model, reference = parallel_model(), make_model()
        train(
            model,
            Run(True, hvd.Sum).sgd(model, process_set=sets[hvd.rank() % 2]),
            [hvd.rank() // 2],
        )
        train(reference, Run(False, hvd.Sum).sgd(reference), [0, 1])
        whole = [parameter.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(whole, list(reference.parameters()))
    finally:
        dist.destroy_process_group()


def test_different_shards_are_not_combined():
    try:
        model = parallel_model()
        with pytest.raises(ValueError, match=r"DTensor that ranks .* hold different shards of"):
            train(model, Run(True, hvd.Average).sgd(model), [0])
    finally:
        dist.destroy_process_group()
