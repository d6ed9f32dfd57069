"""Assigns gradients to buckets, using only facts that are the same on every rank."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from horovod.common import _core
from horovod.common.arguments import Groups
from horovod.common.exchange import NO_GROUP, Parameter, cut_buckets, warn_if_tuning
from horovod.tensorflow._internals import variable_behind


def _bytes_of(source: Any) -> int:
    # Only variables count: a tensor's static shape depends on what each rank has traced.
    return (
        (source.shape.num_elements() or 0) * source.dtype.size
        if isinstance(source, tf.Variable)
        else 0
    )


def by_size(sources: Sequence[Any], indices: Iterable[int], most_bytes: int) -> list[list[int]]:
    order = list(indices)
    parameters = [Parameter(_bytes_of(sources[index])) for index in order]
    return [[order[i] for i in bucket] for bucket in cut_buckets(parameters, 0, most_bytes)]


def plan(sources: Sequence[Any], indices: list[int], groups: Groups) -> list[list[int]]:
    """Cuts `indices` into buckets, from the end, since the last layers' gradients come first."""
    warn_if_tuning("TensorFlow, whose graphs fix their buckets,")
    count, lists = (groups, []) if isinstance(groups, int) else (0, groups or [])
    number_of = {id(variable_behind(v)): n for n, group in enumerate(lists) for v in group}
    order = indices[::-1]
    parameters = [
        Parameter(_bytes_of(sources[i]), number_of.get(id(sources[i]), NO_GROUP)) for i in order
    ]
    most_bytes = int(_core.parse_setting("HOROVOD_BUCKET_BYTES"))
    return [[order[i] for i in bucket] for bucket in cut_buckets(parameters, count, most_bytes)]
