"""pytorch-ignite's `idist`, unchanged, on its "horovod" back end."""

import ignite.distributed as idist
import pytest
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn


def train(local_rank, folder):
    rank, size = idist.get_rank(), idist.get_world_size()
    assert idist.all_reduce(rank + 1) == size * (size + 1) // 2
    assert idist.all_reduce(torch.tensor([rank]), "MAX").item() == size - 1
    assert idist.all_gather(f"rank {rank}") in (["rank 0", "rank 1"], "rank 0", ["rank 0"])
    assert idist.broadcast(1.5 if rank == 0 else None, safe_mode=size > 1) == 1.5
    idist.barrier()

    torch.manual_seed(0)
    inputs = torch.randn(64, 4).double()
    data = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 0).long())
    torch.manual_seed(rank)
    model = idist.auto_model(nn.Linear(4, 2).double())
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.5))
    loader = idist.auto_dataloader(data, batch_size=16, shuffle=False)
    create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss()).run(loader, max_epochs=3)
    metrics = create_supervised_evaluator(model, {"accuracy": Accuracy()}).run(loader).metrics
    torch.save((model.state_dict(), metrics), folder / f"{idist.backend()}.{rank}")


@pytest.mark.timeout(180)
def test_idist_trains_like_one_process(tmp_path):
    with idist.Parallel(backend="horovod", nproc_per_node=2) as parallel:
        parallel.run(train, tmp_path)
    train(0, tmp_path)
    for rank in (0, 1):
        distributed, single = (
            torch.load(tmp_path / name) for name in (f"horovod.{rank}", "None.0")
        )
        torch.testing.assert_close(distributed, single)
