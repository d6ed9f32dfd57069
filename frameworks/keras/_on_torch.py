"""What the wrappers for Keras need of PyTorch. `_on_tensorflow.py` has the same names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod import torch as adapter
from horovod.common.arguments import GradientOptions
from horovod.common.formulas import joint_moments, weighted_moments
from horovod.common.job import Job
from horovod.torch._functional import OPERATORS

__all__ = ["adapter"]

outside_traces = torch.no_grad


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def is_saving() -> bool:
    return False


def evaluate(collective: Callable[[Any], Any], value: Any) -> Any:
    return collective(torch.as_tensor(getattr(value, "value", value)))


def run(keras: Any, op: None) -> None:
    """PyTorch is eager, so there is nothing left to run."""


def broadcast_variables(variables: list[Any], root_rank: int, device: str) -> None:
    named = [(f"variable {index:06}", variable.value) for index, variable in enumerate(variables)]
    adapter.broadcast_parameters(named, root_rank)


def is_tracing() -> bool:
    return False


def have_values(variables: list[Any]) -> bool:
    return True


def moments(inputs: Tensor, axes: Sequence[int], mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and the variance over all ranks, with `axes` kept."""
    weights = torch.ones_like(inputs) if mask is None else torch.ones_like(inputs) * mask[..., None]

    def total(values: Tensor) -> Tensor:
        return values if values.is_meta else adapter.allreduce(values, op=adapter.Sum)

    own = weighted_moments(OPERATORS, inputs, weights, lambda x: x.sum(tuple(axes), keepdim=True))
    count, mean, variance = (one.double() for one in own)
    _, mean, variance = joint_moments(OPERATORS, count, mean, variance, total)
    return mean.to(inputs.dtype), variance.to(inputs.dtype)


class Updater:
    """Reduces a step's gradients as one group, since Keras hands them over all at once."""

    def __init__(self, options: GradientOptions) -> None:
        self.options = options
        self._passes: dict[int, int] = {}
        self._sums: dict[int, Tensor] = {}
        self._resets = Job.resets

    @torch.compiler.disable
    def update(
        self, gradients: Sequence[Any], variables: Sequence[Any], apply: Callable[[list[Any]], Any]
    ) -> Any:
        with torch.no_grad():
            values = [None if gradient is None else gradient.to_dense() for gradient in gradients]
            if self.options.passes_per_step > 1:
                if self._add(values, variables) % self.options.passes_per_step:
                    return None
                divisor = self.options.passes_per_step if self.options.average_passes else 1
                sums = [self._sums.pop(id(variable), None) for variable in variables]
                values = [None if total is None else total / divisor for total in sums]
            reduced = self._reduce(values, variables) if self.options.takes_part() else values
        return apply(reduced)

    def _add(self, values: list[Any], variables: Sequence[Any]) -> int:
        """Accumulates one pass, and returns how many passes these variables have had."""
        if self._resets != Job.resets:
            self._resets, self._passes, self._sums = Job.resets, {}, {}
        passes = 1 + max(self._passes.get(id(variable), 0) for variable in variables)
        self._passes |= dict.fromkeys(map(id, variables), passes)
        for value, variable in zip(values, variables, strict=True):
            if value is not None:
                self._sums[id(variable)] = value + self._sums.get(id(variable), 0)
        return passes

    def _reduce(self, values: list[Any], variables: Sequence[Any]) -> list[Any]:
        options = self.options
        local = set(map(id, options.local_variables))
        has = torch.tensor([value is not None for value in values], device="cpu")
        anyone_has = adapter.allreduce(
            has, op=adapter.Max, process_set=options.process_set
        ).tolist()
        sent = {}
        for index, (value, variable) in enumerate(zip(values, variables, strict=True)):
            if id(variable) not in local and anyone_has[index]:
                sent[index] = torch.zeros_like(variable.value) if value is None else value
            elif value is not None and options.scale_local_gradients:
                values[index] = value / len(options.process_set.ranks)
        results = adapter.grouped_allreduce(
            list(sent.values()),
            compression=options.compression,
            op=options.op,
            prescale_factor=1 / options.predivide_factor,
            postscale_factor=options.predivide_factor,
            process_set=options.process_set,
        )
        for index, result in zip(sent, results, strict=True):
            values[index] = result
        return values
