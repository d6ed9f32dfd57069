"""What PyTorch users store. For a release: `horovodrun -np 2 python stored_torch.py FOLDER`."""

import pickle
import sys
from pathlib import Path

import torch

import horovod.torch as hvd

STEPS = 2


def make_model(norm=hvd.SyncBatchNorm):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), norm(4)).double()
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(12.0).view(4, 3).sin())
    return model


def make_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def train(model, optimizer, steps, ranks):
    """On the batches of these ranks, joined into one."""
    for step in steps:
        x = torch.cat([torch.arange(12.0).view(4, 3).add(step + 7 * rank).cos() for rank in ranks])
        optimizer.zero_grad()
        model(x.double()).sub(1).pow(4).mean().backward()
        optimizer.step()


def store(folder):
    hvd.init()
    hvd.start_timeline(folder / "timeline.json", mark_cycles=True)
    for _ in range(3):
        hvd.allreduce(torch.ones(4), name="loss")
    hvd.barrier()
    hvd.stop_timeline()

    files = {}
    for name, options in (("optimizer", {}), ("sharded", {"sharded": True})):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(
            make_optimizer(model), named_parameters=model.named_parameters(), **options
        )
        train(model, optimizer, range(STEPS), [hvd.rank()])
        files[f"{name}.pickle"] = pickle.dumps((model, optimizer))
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if hvd.rank() == 0:
        torch.save(checkpoint, folder / "sharded.pt")
        for name, content in files.items():
            (folder / name).write_bytes(content)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
