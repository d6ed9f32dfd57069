"""Which of TensorFlow's tensors can be sent."""

from typing import Any

import tensorflow as tf
from horovod.common import _core

# The core's dtype names match TensorFlow's.
BY_NAME = {traits.name: traits for traits in _core.dtypes()}


def _refusal(message: str) -> Exception:
    """An exception of the class that TensorFlow raises for an op's unsupported dtype."""
    if tf.executing_eagerly():
        error: Exception = tf.errors.InvalidArgumentError(None, None, message)
        return error
    return TypeError(message)


def as_sendable(value: Any) -> Any:
    """`value` as a dense tensor of a fixed-size type."""
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise ValueError(f"a {type(value).__name__} cannot be sent; make it dense first")
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.base_dtype.name not in BY_NAME:
        raise _refusal(
            f"a tensor of {tensor.dtype.name} cannot be sent; cast it first, or use "
            "broadcast_object() or allgather_object()"
        )
    return tensor


def as_reducible(value: Any) -> Any:
    """Refuses an opaque dtype before a compressor or a cast can hide it from the core's check."""
    tensor = as_sendable(value)
    if BY_NAME[tensor.dtype.base_dtype.name].is_opaque:
        raise _refusal(
            f"a tensor of {tensor.dtype.name} cannot be reduced, only broadcast, gathered or "
            "exchanged; cast it to a wider type first"
        )
    return tensor
