"""Batch normalization over every rank's batch."""

from typing import Any

import torch
from horovod.common.constants import Sum
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch._internals import is_compiling
from horovod.torch.mpi_ops import allreduce
from torch import Tensor


class SyncBatchNorm(torch.nn.SyncBatchNorm):
    """`BatchNorm1d`, `2d` or `3d` with the statistics of all ranks' batches together.

    The batches may differ in size, or be empty, and a rank may have joined. Every other rank must
    run the layer's forward and backward passes, except when evaluating with running statistics.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, None, device, dtype
        )
        self.process_set = process_set

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: ProcessSet | None = None) -> Any:
        """Returns `module`, with its batch normalization layers converted to this class."""
        converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module)
        for layer in converted.modules():
            if type(layer) is torch.nn.SyncBatchNorm:
                layer.__class__ = cls
                vars(layer)["process_set"] = process_group or global_process_set
        return converted

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm got an input of shape {list(input.shape)}; it must be "
                f"[batch, {self.num_features}, ...]"
            )
        if not self.training and self.running_mean is not None:
            return torch.nn.functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias,
                False, 0.0, self.eps,
            )  # fmt: skip

        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = self._joint_statistics(values)
        # Reading `count` would wait for a GPU, so check this rank's own size first.
        if not is_compiling() and input.numel() <= self.num_features and count == 1:
            raise ValueError("SyncBatchNorm needs more than 1 value per channel over all ranks")
        self._update_running_statistics(count, mean.detach(), variance.detach())

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        per_channel = (-1,) + (1,) * (input.dim() - 2)
        scale, shift = (part.to(values.dtype).view(per_channel) for part in (scale, shift))
        return torch.addcmul(shift, values, scale).to(input.dtype)

    def _joint_statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The count, mean and variance over all ranks. Autograd derives the backward pass."""
        dims = [0, *range(2, values.dim())]
        own_count = values.numel() // self.num_features
        if own_count == 0:
            own_variance = own_mean = values.sum(dims)
        else:
            own_variance, own_mean = torch.var_mean(values, dims, correction=0)
        own_variance, own_mean = own_variance.double(), own_mean.double()

        sums = torch.cat([own_mean * own_count, own_mean.new_full((1,), own_count)])
        sums = allreduce(sums, op=Sum, process_set=self.process_set)
        count = sums[-1].detach()
        mean = sums[:-1] / count.clamp(min=1)
        # A second allreduce sums the squares about the joint mean: plain squares would lose a small
        # variance to rounding.
        squares = (own_variance + (own_mean - mean) ** 2) * own_count
        squares = allreduce(squares, op=Sum, process_set=self.process_set)
        return count, mean, squares / count.clamp(min=1)

    def _update_running_statistics(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or not self.track_running_stats:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        rate = 1 / self.num_batches_tracked.double() if self.momentum is None else self.momentum
        weight = rate * count.clamp(max=1)  # An empty batch changes nothing.
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(running + (new - running) * weight)
