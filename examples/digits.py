"""Learns scikit-learn's handwritten digits:  horovodrun -np 2 python digits.py"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import horovod.torch as hvd

EPOCHS = 12


def main() -> None:
    hvd.init()
    torch.manual_seed(hvd.rank())

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), test_size=0.2, random_state=0)

    # Each rank takes its own share of the data.
    dataset = TensorDataset(images[train], labels[train])
    sampler: DistributedSampler[int] = DistributedSampler(dataset, hvd.size(), hvd.rank())
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    test = test[hvd.rank() :: hvd.size()]

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 4 * 4, 10),
    )  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

        with torch.no_grad():
            correct = hvd.allgather(model(images[test]).argmax(1) == labels[test])
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}: test accuracy {correct.float().mean():.1%}")


if __name__ == "__main__":
    main()
