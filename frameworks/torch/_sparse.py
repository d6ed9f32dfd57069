"""Allreduce of sparse tensors: gather every rank's rows, and add those that coincide."""

from collections.abc import Callable
from typing import Any

import torch
from horovod.common._core import Handle
from horovod.common.constants import ALLGATHER, WITHOUT_JOINED, Average, Sum
from horovod.common.process_sets import ProcessSet
from horovod.torch._dtypes import check_reducible
from horovod.torch._submit import Tensors, start
from torch import Tensor


def start_sparse_allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    process_set: ProcessSet,
    present: Callable[[Tensor], Any] = lambda total: total,
) -> Handle:
    """The handle gives `present(total)`.

    The total is coalesced, with the same bits on every rank.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"tensor must be a sparse COO tensor, not {found}")
    if op not in (Average, Sum):
        raise ValueError(f"op is {op!r}; for a sparse tensor it must be Average or Sum")
    check_reducible(tensor)
    merged = tensor.detach().coalesce()
    shape, dtype = merged.shape, merged.dtype
    # Holds no values. Its shape makes the ranks compare the tensor's shape and the op.
    shape_check = torch.empty((0, *shape, op), dtype=torch.uint8, device=merged.device)

    def add_up(gathered: Tensors, _: Handle) -> Any:
        # Clone: adding to a sparse tensor resizes its memory, and the engine's cannot be resized.
        indices, values = gathered[0].t().clone(), gathered[1].clone()
        is_integral = not (dtype.is_floating_point or dtype.is_complex)
        values = values.to(
            torch.promote_types(dtype, torch.int64 if is_integral else torch.float32)
        )
        divisor = len(process_set.ranks) if op == Average else 1
        # Floats are divided first, so that an average that fits does not overflow.
        values = values if is_integral else values / divisor
        total = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
        total = total.div(divisor, rounding_mode="trunc") if is_integral else total
        return present(total.to(dtype))

    parts = (merged.indices().t(), merged.values(), shape_check)
    return start(ALLGATHER, parts, name, process_set, flags=WITHOUT_JOINED, present=add_up)
