"""Formulas over all ranks' tensors, for any framework.

Nothing here branches on a tensor's values, so compilers can trace it and autograd can
differentiate it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from horovod.common.constants import Product, Sum

Tensor = Any
# The allreduce of several tensors, with the given op.
Reduce = Callable[[int, list[Tensor]], Sequence[Tensor]]


class Operators(NamedTuple):
    """What the formulas need of a framework, besides its arithmetic operators."""

    equal: Callable[..., Tensor]
    where: Callable[..., Tensor]
    stack: Callable[..., Tensor]
    cast: Callable[..., Tensor]  # Takes a tensor and a dtype.


def _nonzero(ops: Operators, tensor: Tensor) -> Tensor:
    """The tensor with ones in place of its zeros, to divide by."""
    is_zero = ops.equal(tensor, 0)
    return ops.where(is_zero, ops.cast(is_zero, tensor.dtype), tensor)


# ---- Batch normalization ----


def weighted_moments(
    ops: Operators, values: Tensor, weights: Tensor, total: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's count, mean and variance. `total` sums over the batch, and keeps its axes."""
    count = total(weights)
    divisor = _nonzero(ops, count)
    mean = total(values * weights) / divisor
    deviations = values - mean
    return count, mean, total(deviations * deviations * weights) / divisor


def joint_moments(
    ops: Operators, count: Tensor, mean: Tensor, variance: Tensor, total: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of all ranks' batches together, from this rank's.

    The three have the same shape, and `total` sums over the ranks.
    """
    sums = total(ops.stack([count, count * mean]))
    divisor = _nonzero(ops, sums[0])
    joint_mean = sums[1] / divisor
    # A second allreduce sums the squares about the joint mean: plain squares would lose a small
    # variance to rounding.
    offset = mean - joint_mean
    return sums[0], joint_mean, total((variance + offset * offset) * count) / divisor


# ---- Derivatives ----


def slopes(ops: Operators, op: int, values: list[Tensor], reduce: Reduce) -> list[Tensor]:
    """The derivative of a Min, Max or Product over all ranks with respect to this rank's values."""
    if op == Product:
        return _products_of_others(ops, values, reduce)
    # Ranks that tie share the derivative equally, as in the frameworks' own reductions.
    pairs = zip(values, reduce(op, values), strict=True)
    wins = [ops.where(ops.equal(value, best), 1, 0) for value, best in pairs]
    return [
        ops.cast(win, value.dtype) / ops.cast(_nonzero(ops, winners), value.dtype)
        for value, win, winners in zip(values, wins, reduce(Sum, wins), strict=True)
    ]


def _products_of_others(ops: Operators, values: list[Tensor], reduce: Reduce) -> list[Tensor]:
    """The product of the other ranks' values, with no division by zero."""
    factors = [_nonzero(ops, value) for value in values]
    counts = [ops.where(ops.equal(value, 0), 1, 0) for value in values]
    # These are all zero. They carry the second derivative with respect to a value that is zero.
    zeros = [
        ops.where(ops.equal(value, 0), value, ops.cast(count, value.dtype))
        for value, count in zip(values, counts, strict=True)
    ]
    products = reduce(Product, factors)
    all_counts, all_zeros = reduce(Sum, counts), reduce(Sum, zeros)
    results = []
    for i, factor in enumerate(factors):
        others = all_counts[i] - counts[i]
        has_none = ops.cast(ops.equal(others, 0), factor.dtype)
        product_of_zeros = ops.where(ops.equal(others, 1), all_zeros[i] - zeros[i], has_none)
        results.append(products[i] / factor * product_of_zeros)
    return results
