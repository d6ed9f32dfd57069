import copy

import pytest
import torch
from joint import Net, mse
from support import COMPLEX, FLOATS, assert_same_bits

import horovod.torch as hvd

pytestmark = [pytest.mark.ranks(1, 2, 3, 4, 5, HOROVOD_SHM_CHUNK_BYTES=256), pytest.mark.on_cpu]


def adasum(tensors):
    """The paper's formula, applied to the two halves of the ranks in turn."""
    if len(tensors) == 1:
        return tensors[0].to(torch.promote_types(tensors[0].dtype, torch.float64))
    half = 1 << (len(tensors) - 1).bit_length() - 1
    a, b = adasum(tensors[:half]), adasum(tensors[half:])
    dot = (a.conj() * b).sum().real
    return sum((1 - dot / (2 * x.norm() ** 2)) * x if x.any() else x for x in (a, b))


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX, ids=str)
def test_tensors_each_have_their_own_dot_products(dtype):
    group = [(torch.randn(shape, dtype=dtype) + 1) for shape in [(), (0,), (3,), (31, 17)]]
    expected = [adasum(hvd.allgather(tensor[None])).to(dtype) for tensor in group]
    results = hvd.grouped_allreduce(group, op=hvd.Adasum)
    torch.testing.assert_close(results, expected)
    assert_same_bits(results)
    scaled = hvd.allreduce_(group[-1].t(), op=hvd.Adasum, prescale_factor=4, postscale_factor=0.5)
    torch.testing.assert_close(scaled.t(), expected[-1] * 2)


def test_orthogonal_tensors_add_and_equal_ones_average():
    ones = torch.ones(hvd.size())
    assert torch.equal(hvd.allreduce(torch.eye(hvd.size())[hvd.rank()], op=hvd.Adasum), ones)
    assert torch.equal(hvd.allreduce(ones * 1e-30, op=hvd.Adasum), ones * 1e-30)
    assert torch.equal(hvd.allreduce(ones * 0, op=hvd.Adasum), ones * 0)


def test_a_joined_rank_counts_as_zero():
    everyone = hvd.allgather(torch.randn(1, 100))
    if hvd.rank() != 1:
        mine = everyone[hvd.rank()].clone()
        everyone[1:2] = 0
        torch.testing.assert_close(hvd.allreduce(mine, op=hvd.Adasum), adasum(everyone).float())
    hvd.join()


def test_the_optimizer_combines_each_ranks_own_step():
    torch.manual_seed(0)
    model = Net()
    replicas = [copy.deepcopy(model) for _ in range(hvd.size())]
    own, *locals_ = (torch.optim.Adam(m.parameters(), 0.01) for m in [model, *replicas])
    optimizer = hvd.DistributedOptimizer(own, model.named_parameters(), op=hvd.Adasum)
    for step in range(3):
        start = copy.deepcopy(replicas[0].state_dict())
        runs = [
            (hvd.rank(), model, optimizer),
            *zip(range(hvd.size()), replicas, locals_, strict=True),
        ]
        for rank, network, stepper in runs:
            stepper.zero_grad()
            mse(network, rank, step, branch=rank == 0).backward()
            stepper.step()
        states = [replica.state_dict() for replica in replicas]
        joint = {k: v + adasum([state[k] - v for state in states]) for k, v in start.items()}
        for replica in replicas:
            replica.load_state_dict(joint)
        torch.testing.assert_close(dict(model.state_dict()), joint)
    assert_same_bits(model.parameters())
