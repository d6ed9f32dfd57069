"""Maps PyTorch's dtypes to the core's, and works around what PyTorch lacks for the rarer ones."""

from typing import Any

import torch
from horovod.common import _core
from torch import Tensor

# The core's dtype names match PyTorch's. Quantized tensors are refused, since their scale is not in
# their memory.
_KNOWN = {
    dtype: traits
    for traits in _core.dtypes()
    if isinstance(dtype := getattr(torch, traits.name, None), torch.dtype)
    and not traits.name.startswith(("qint", "quint"))
}
NUMBERS = {dtype: traits.number for dtype, traits in _KNOWN.items()}
# The dtypes that can be sent but not reduced.
OPAQUE = frozenset(dtype for dtype, traits in _KNOWN.items() if traits.is_opaque)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNPICKLABLE = OPAQUE | {getattr(torch, f"uint{bits}", None) for bits in (16, 32, 64)}


def check_reducible(tensor: Tensor) -> None:
    """Refuses an opaque dtype, where PyTorch would fail on it before the core's own check."""
    if tensor.dtype in OPAQUE:
        raise ValueError(
            f"a tensor of {str(tensor.dtype).removeprefix('torch.')} cannot be reduced, only "
            "broadcast, gathered or exchanged; cast it to a wider type first"
        )


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the tensor's bits as integers, with the same shape and strides."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def copyable(tensor: Tensor) -> Tensor:
    """The tensor, or a view of it for which PyTorch is sure to have `copy_` and `cat`."""
    return as_integers(tensor) if tensor.dtype in OPAQUE and not tensor.is_complex() else tensor


def typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes `copyable` and `as_integers`."""
    return tensor if tensor.dtype is dtype else tensor.view(dtype).data


def _rebuild(bits: Tensor, dtype: torch.dtype, requires_grad: bool, attributes: Any) -> Tensor:
    tensor = typed(bits, dtype).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def reduce_for_pickle(tensor: Tensor) -> Any:
    """PyTorch pickles a tensor of any type, but cannot load one of its newer types again."""
    if tensor.dtype not in _UNPICKLABLE or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    bits = as_integers(tensor.detach().resolve_conj().resolve_neg())
    return _rebuild, (bits, tensor.dtype, tensor.requires_grad, vars(tensor))
