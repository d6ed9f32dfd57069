"""Broadcasts what a plain broadcast cannot: text, and values whose shape only the root knows."""

from typing import Any

import tensorflow as tf
from horovod.tensorflow import _ops
from horovod.tensorflow._call import OpCall, part_of
from horovod.tensorflow._internals import is_for_xla


def is_plain(variable: Any) -> bool:
    return is_for_xla() or (variable.shape.is_fully_defined() and variable.dtype != tf.string)


def _part(call: OpCall, part: str) -> OpCall:
    return call._replace(key=part_of(call.key, part))


def _vector(call: OpCall, own: Any) -> Any:
    """The root's vector, of any length."""
    own_length = tf.size(own, tf.int64)
    (length,) = _ops.run(_part(call, "length"), [own_length])
    room = tf.cond(tf.equal(length, own_length), lambda: own, lambda: tf.zeros([length], own.dtype))
    return _ops.run(call, [room])[0]


def broadcast(call: OpCall, own: Any) -> Any:
    if own.dtype != tf.string:
        shape = _vector(_part(call, "shape"), tf.shape(own, tf.int64))
        return tf.reshape(_vector(call, tf.reshape(own, [-1])), shape)
    data = _vector(call, tf.io.decode_raw(tf.io.serialize_tensor(own), tf.uint8))
    characters = tf.gather([bytes([code]) for code in range(256)], tf.cast(data, tf.int32))
    return tf.io.parse_tensor(tf.strings.reduce_join(characters), tf.string)
