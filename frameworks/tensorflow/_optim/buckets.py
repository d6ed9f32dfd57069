"""Assigns gradients to buckets, using only facts that are the same on every rank."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from horovod.common import _core, tuning
from horovod.common.arguments import Groups
from horovod.common.bucketing import cut_by_size, cut_evenly
from horovod.tensorflow._internals import variable_behind


def _bytes_of(source: Any) -> int:
    # Only variables count: a tensor's static shape depends on what each rank has traced.
    return (
        (source.shape.num_elements() or 0) * source.dtype.size
        if isinstance(source, tf.Variable)
        else 0
    )


def by_size(sources: Sequence[Any], indices: Iterable[int], most_bytes: int) -> list[list[int]]:
    return cut_by_size(indices, lambda index: _bytes_of(sources[index]), most_bytes)


def plan(sources: Sequence[Any], indices: list[int], groups: Groups) -> list[list[int]]:
    """Cuts `indices` into buckets, from the end, since the last layers' gradients come first."""
    tuning.warn_if_on("TensorFlow, whose graphs fix their buckets,")
    if isinstance(groups, int):
        return cut_evenly(indices, groups)
    number_of = {id(variable_behind(v)): n for n, group in enumerate(groups or ()) for v in group}
    given: dict[int | None, list[int]] = {}
    for index in reversed(indices):
        given.setdefault(number_of.get(id(sources[index])), []).append(index)
    rest = by_size(sources, given.pop(None, []), int(_core.parse_setting("HOROVOD_BUCKET_BYTES")))
    return [*given.values(), *rest]
