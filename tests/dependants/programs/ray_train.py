"""Trains with Ray Train on the running cluster, and then alone: ray_train.py WORKERS"""

import json
import os
import socket
import sys

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.horovod import HorovodTrainer

import horovod.torch as hvd


def make(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    model = torch.nn.Sequential(*layers).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def fit(model, optimizer, rank, size):
    torch.manual_seed(100)
    for batch in torch.randn(10, 6, 4, dtype=torch.float64):
        x = batch[rank::size]
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def train_loop():
    hvd.init()
    context = ray.train.get_context()
    assert (hvd.rank(), hvd.local_rank()) == (context.get_world_rank(), context.get_local_rank())
    model, optimizer = make(seed=hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    own = {
        "weights": fit(model, optimizer, hvd.rank(), hvd.size()),
        "place": [socket.gethostname(), hvd.local_rank(), hvd.local_size()],
    }
    ray.train.report({"ranks": json.dumps(hvd.allgather_object(own))})


if __name__ == "__main__":
    ray.init(address="auto")
    trainer = HorovodTrainer(
        train_loop,
        scaling_config=ScalingConfig(num_workers=int(sys.argv[1]), trainer_resources={"CPU": 0}),
        run_config=RunConfig(storage_path=os.getcwd(), verbose=0),
    )
    ranks = json.loads(trainer.fit().metrics["ranks"])
    print(json.dumps({"ranks": ranks, "alone": fit(*make(seed=0), 0, 1)}))
