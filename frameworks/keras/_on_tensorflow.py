"""What the wrappers for Keras need of TensorFlow. `_on_torch.py` has the same names."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from horovod import tensorflow as adapter
from horovod.common.formulas import joint_moments, weighted_moments
from horovod.tensorflow import _xla
from horovod.tensorflow._gradients import OPERATORS
from horovod.tensorflow._internals import is_saving, unconverted, variable_behind
from horovod.tensorflow._optim.updater import Updater
from horovod.tensorflow._reductions import on_device

__all__ = ["Updater", "adapter", "is_saving", "unconverted"]

outside_traces = tf.init_scope

_xla.patch_keras_auto_jit()  # Keras may have been imported since horovod.tensorflow was.


def evaluate(collective: Callable[[Any], Any], value: Any) -> Any:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return collective(value)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(collective(value))


def run(keras: Any, op: Any) -> None:
    """In `tf.compat.v1` mode, runs `op` in Keras's session."""
    if op is not None:
        package = keras if hasattr(keras.backend, "get_session") else tf.compat.v1.keras
        package.backend.get_session().run(op)


def broadcast_variables(variables: list[Any], root_rank: int, device: str) -> Any:
    with on_device(device):
        return adapter.broadcast_variables(variables, root_rank)


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def have_values(variables: list[Any]) -> bool:
    """Variables created in a tf.function are initialized only after its first trace."""
    with tf.init_scope():
        return all(variable_behind(variable).is_initialized() for variable in variables)


def moments(inputs: Any, axes: Any, mask: Any) -> tuple[Any, Any]:
    """The mean and the variance over all ranks, with `axes` kept."""
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    weights = tf.ones_like(values)
    if mask is not None:
        weights *= tf.cast(mask, values.dtype)[..., None]
    own = weighted_moments(OPERATORS, values, weights, lambda x: tf.reduce_sum(x, axes, True))
    count, mean, variance = (tf.cast(one, tf.float64) for one in own)
    _, mean, variance = joint_moments(
        OPERATORS, count, mean, variance, lambda x: adapter.allreduce(x, op=adapter.Sum)
    )
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
