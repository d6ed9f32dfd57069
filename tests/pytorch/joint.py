"""Runs one training script twice: on the ranks, and as one process on the joint batch."""

import contextlib
import warnings

import torch
from support import assert_same_bits, default_device
from torch import nn

import horovod.torch as hvd


class Net(nn.Module):
    """Has a layer that is used twice, a branch that is optional, and one that is never used."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 200)
        self.wide = nn.Linear(200, 200)  # Large enough for its gradient to be lent, not copied.
        self.branch = nn.Linear(200, 200)
        self.unused = nn.Linear(2, 2)
        self.last = nn.Linear(200, 3)
        self.double()

    def forward(self, x, branch=True, through=lambda layer, x: layer(x)):
        x = through(self.wide, self.first(x).tanh()).tanh()
        if branch:
            x = x + self.branch(x)
        return self.last(through(self.wide, x).tanh())


def batch(rank, step, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    values = torch.randn(4, 9, generator=generator, device="cpu")
    return values.to(default_device(), dtype).split([6, 3], dim=1)


def mse(model, rank, step, *, dtype=torch.float64, **options):
    x, y = batch(rank, step, dtype)
    return (model(x, **options) - y).square().mean()


class Run:
    """A script's view of its world. `losses(rank)` gives that rank's loss, or None."""

    def __init__(self, distributed, op):
        self.distributed = distributed
        self.op = op
        self.size = hvd.size()
        self.ranks = [hvd.rank()] if distributed else list(range(self.size))

    def model(self, make=Net):
        """Starts from another seed on each rank, and ends with rank 0's weights."""
        torch.manual_seed(self.ranks[0])
        model = make()
        if self.distributed:
            hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model

    def wrap(self, optimizer, model=None, **options):
        if not self.distributed:
            return optimizer
        names = None if model is None else model.named_parameters()
        return hvd.DistributedOptimizer(optimizer, names, op=self.op, **options)

    def sgd(self, model, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
        return self.wrap(optimizer, model, **options)

    def loss(self, losses):
        present = [loss for rank in self.ranks if (loss := losses(rank)) is not None]
        divisor = self.size if not self.distributed and self.op == hvd.Average else 1
        return sum(present) / divisor if present else None

    def backward(self, losses):
        if (loss := self.loss(losses)) is not None:
            loss.backward()
        return loss

    def train(self, model, optimizer, steps=4, **options):
        for step in range(steps):
            optimizer.zero_grad()
            self.backward(lambda rank, step=step: mse(model, rank, step, **options))
            optimizer.step()

    @contextlib.contextmanager
    def synchronized(self, optimizer):
        """Horovod's idiom for changing gradients before a step."""
        if not self.distributed:
            yield
            return
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            yield

    @staticmethod
    @contextlib.contextmanager
    def counting_releases():
        """Collects the warnings that backward() returned early."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "backward")
            yield caught


def assert_like_one_process(script, op=hvd.Average, tolerance=1e-9):
    """`script(run)` returns its model. Weights and gradients must be the joint batch's."""
    actual, expected = script(Run(True, op)), script(Run(False, op))

    def contents(model):
        grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        dense = {name: g if g is None else g.to_dense() for name, g in grads.items()}
        return dict(model.state_dict()) | dense

    torch.testing.assert_close(contents(actual), contents(expected), rtol=tolerance, atol=tolerance)
    assert_same_bits(actual.state_dict().values())
