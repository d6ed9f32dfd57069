"""Cutting a list of gradients into buckets, which keep its order."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")


def cut_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Buckets of at most `limit` in size, except that a larger item is never split."""
    buckets: list[list[T]] = []
    room = 0
    for item in items:
        size = size_of(item)
        if not buckets or size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room = max(room - size, 0)
    return buckets


def cut_evenly(items: list[T], count: int) -> list[list[T]]:
    """Cuts `items` into `count` buckets, or fewer if some would be empty."""
    ends = [len(items) * part // count for part in range(count + 1)]
    return [items[start:end] for start, end in pairwise(ends) if start < end]
