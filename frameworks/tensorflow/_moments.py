"""Batch normalization's statistics over all ranks, for any version of Keras."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.common.formulas import joint_moments, weighted_moments
from horovod.common.job import Job
from horovod.tensorflow._gradients import OPERATORS
from horovod.tensorflow._internals import is_saving, unconverted
from horovod.tensorflow.mpi_ops import Sum, allreduce


def moments(inputs: Any, axes: Any, mask: Any) -> tuple[Any, Any]:
    """The mean and the variance over all ranks, with `axes` kept."""
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    weights = tf.ones_like(values)
    if mask is not None:
        weights *= tf.cast(mask, values.dtype)[..., None]
    own = weighted_moments(OPERATORS, values, weights, lambda x: tf.reduce_sum(x, axes, True))
    count, mean, variance = (tf.cast(one, tf.float64) for one in own)
    _, mean, variance = joint_moments(OPERATORS, count, mean, variance, _sum)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _sum(values: Any) -> Any:
    return allreduce(values, op=Sum)


def layer_moments(plain: Callable[..., Any], layer: Any, *arguments: Any, **keywords: Any) -> Any:
    """What a layer's `_moments` method, `plain`, would return on the joint batch."""
    if is_saving():  # A SavedModel must load without our ops.
        return plain(layer, *arguments, **keywords)
    given = inspect.signature(plain).bind(layer, *arguments, **keywords).arguments
    axes = given.get("reduction_axes") or layer._reduction_axes  # Keras 2 passes them.
    both = moments(given["inputs"], axes, given.get("mask"))
    return both if given.get("keep_dims") else tuple(tf.squeeze(one, axes) for one in both)


@functools.cache
def _patch(package: Any) -> None:
    kinds = package.layers.BatchNormalization.__mro__
    owner: Any = next(kind for kind in kinds if "_moments" in vars(kind))
    plain = owner._moments

    @unconverted
    @functools.wraps(plain)
    def _moments(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if layer.synchronized and Job.active and not tf.distribute.has_strategy():
            return layer_moments(plain, layer, *arguments, **keywords)
        return plain(layer, *arguments, **keywords)

    owner._moments = _moments


def patch_keras() -> None:
    """Makes `BatchNormalization(synchronized=True)` span the ranks, in each loaded Keras."""
    for package in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        if hasattr(package, "layers") and package.backend.backend() == "tensorflow":
            _patch(package)
