"""What is measured. The workers also run on Horovod 0.28.1's Python 3.9."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from contenders import Contender


def resnet50_sizes() -> list[int]:
    """The element counts of ResNet-50's 161 parameter tensors."""
    sizes, inputs = [64 * 3 * 7 * 7, 64, 64], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions = [(inputs, width), (9 * width, width), (width, 4 * width)]
            if block == 0:
                convolutions.append((inputs, 4 * width))
            for fan_in, channels in convolutions:
                sizes += [fan_in * channels, channels, channels]
            inputs = 4 * width
    return [*sizes, 2048 * 1000, 1000]


# For each workload: its tensors' element counts, and how many calls make one sample.
SUMS = {
    "4 B": ([1], 64),
    "64 KiB": ([1 << 14], 32),
    "1 MiB": ([1 << 18], 16),
    "64 MiB": ([1 << 24], 2),
    "resnet50": (resnet50_sizes(), 2),
    "1000x1KiB": ([256] * 1000, 2),
}
MANY = {f"{10**power}x1KiB": ([256] * 10**power, 2) for power in range(1, 6)}
TRAININGS = ("train-mlp", "train-transformer")


class Sum:
    """float32 sums in place. Each call sums the last result, so one check covers them all."""

    def __init__(self, contender: Contender, name: str) -> None:
        sizes, self._calls = (SUMS | MANY)[name]
        self._contender = contender
        self._patterns = [((np.arange(n) + i) % 251 + 1).astype("f4") for i, n in enumerate(sizes)]
        self._arrays, self._call = contender.prepare_sum(name, sizes)

    def sample(self) -> float:
        for index, pattern in enumerate(self._patterns):
            np.multiply(pattern, self._contender.rank + 1, out=self._arrays[index])
        call = self._call
        self._contender.barrier()
        start = time.perf_counter()
        self._contender.repeat(call, self._calls)
        elapsed = time.perf_counter() - start
        size = self._contender.size
        factor = np.float32(sum(range(size + 1)) * float(size) ** (self._calls - 1))
        for index, pattern in enumerate(self._patterns):
            if not np.array_equal(self._arrays[index], pattern * factor):
                raise AssertionError(f"tensor {index} has a wrong sum")
        return elapsed / self._calls

    def fingerprint(self) -> float:
        return 0


def make_model(name: str) -> tuple[Any, tuple[int, ...]]:
    """The model, and the shape of one rank's batch."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "train-mlp":
        layers = [layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.Sequential(*layers), (16, 1024)
    encoders = [nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(8)]
    return nn.Sequential(*encoders), (4, 16, 64)


def keep_freed_memory() -> None:
    """By default glibc gives freed gradients back to the kernel or not, as the heap happens to lie.

    That changes a training step by a third from one process to the next.
    """
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


class Training:
    """Steps of plain SGD, or of AdamW, checked against one process on the joint batch."""

    _STEPS = 4

    def __init__(self, contender: Contender, name: str) -> None:
        import torch

        keep_freed_memory()
        name, _, kind = name.partition(" with ")
        make_optimizer = partial(getattr(torch.optim, kind or "SGD"), lr=1e-5 if kind else 0.01)
        self._contender = contender
        self._model, shape = make_model(name)
        inputs, targets = torch.randn(2, 2, *shape)
        optimizer = make_optimizer(self._model.parameters())
        model, optimizer = contender.prepare_training(self._model, optimizer)
        self._optimizer = optimizer
        self._step = self._stepper(
            model, optimizer, inputs[contender.rank], targets[contender.rank]
        )

        reference, _ = make_model(name)
        ranks = slice(None) if contender.exchanges else slice(contender.rank, contender.rank + 1)
        reference_step = self._stepper(
            reference,
            make_optimizer(reference.parameters()),
            inputs[ranks].flatten(0, 1),
            targets[ranks].flatten(0, 1),
        )
        for _ in range(3):
            self._step()
            reference_step()
        expected = dict(reference.named_parameters())
        for key, parameter in self._model.named_parameters():
            error = (parameter.grad - expected[key].grad).norm()
            if not error <= 0.01 * expected[key].grad.norm():
                raise AssertionError(f"{key} has a wrong gradient")

    @staticmethod
    def _stepper(model: Any, optimizer: Any, inputs: Any, targets: Any) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()

        return step

    def sample(self) -> float:
        self._contender.barrier()
        start = time.perf_counter()
        for _ in range(self._STEPS):
            self._step()
        return (time.perf_counter() - start) / self._STEPS

    def state_bytes(self) -> int:
        """The size of the optimizer's state on this rank."""
        states = getattr(self._optimizer, "optim", self._optimizer).state.values()
        return sum(
            v.untyped_storage().nbytes() for s in states for v in s.values() if v is not None
        )

    def fingerprint(self) -> float:
        """A value that is equal on both ranks as long as their weights are."""
        if not self._contender.exchanges:
            return 0
        return sum(float(p.detach().sum()) for p in self._model.parameters())
