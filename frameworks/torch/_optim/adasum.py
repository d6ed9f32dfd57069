"""The Adasum optimizer: each rank steps by itself, and the changes to the weights are combined."""

from collections.abc import Callable
from typing import Any

import torch
from horovod.common.constants import Adasum
from horovod.torch._internals import never_compiled
from horovod.torch._optim.exchange import Exchange
from horovod.torch._optim.options import parameters_of
from horovod.torch.mpi_ops import grouped_allreduce
from torch import Tensor


class AdasumExchange(Exchange):
    def synchronize(self) -> None:
        """Gradients stay local."""

    @never_compiled
    def step(self, optimizer: torch.optim.Optimizer, local_step: Callable[[], Any]) -> Any:
        super().synchronize()
        ordered = self.options.ordered(parameters_of(optimizer))
        trainable = [parameter for _, parameter in ordered if parameter.requires_grad]
        before = [parameter.detach().clone() for parameter in trainable]
        result = local_step()
        weights = [parameter.detach() for parameter in trainable]
        changes: list[Tensor] = []
        for weight, old in zip(weights, before, strict=True):
            changes.append(weight - old)
            weight.copy_(old)  # So that an error below leaves the replicas equal.
        del before
        options = self.options
        combined = grouped_allreduce(
            changes, None, self.name, options.compression, Adasum, process_set=options.process_set
        )
        for weight, change in zip(weights, combined, strict=True):
            weight.add_(change)
        self.stepped()
        return result
