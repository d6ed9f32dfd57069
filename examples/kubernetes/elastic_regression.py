"""Fits a line while workers come and go:  horovodrun --min-np 1 python elastic_regression.py"""

import argparse

import torch

import horovod.torch as hvd

STEPS_PER_COMMIT = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps

    hvd.init()
    model = torch.nn.Linear(8, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.05))

    @hvd.elastic.run  # Called again, from the last commit, whenever the workers change.
    def train(state: hvd.elastic.TorchState) -> None:
        if hvd.rank() == 0:
            print(f"step {state.step}: {hvd.size()} workers")
        while state.step < steps:
            inputs = torch.randn(32, 8)
            optimizer.zero_grad()
            (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            state.step += 1
            if state.step % STEPS_PER_COMMIT == 0:
                state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    if hvd.rank() == 0:
        print(f"the largest error of a weight is {(model.weight - 1).abs().max():.4f}")


if __name__ == "__main__":
    main()
