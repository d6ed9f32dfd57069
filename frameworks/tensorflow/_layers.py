"""The part of `broadcast_variables` for lookup tables and for Keras's preprocessing layers."""

import gc
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from horovod.common import preprocessing
from horovod.common.constants import BROADCAST
from horovod.common.process_sets import ProcessSet
from horovod.tensorflow import _any_shape, _ops
from horovod.tensorflow._call import OpCall, id_of, key_for
from horovod.tensorflow._internals import variable_behind

# The variables from which Normalization and Discretization compute their state.
_ADAPTED = frozenset(("mean", "variance", "summary"))


def _is_adapted(variable: Any) -> bool:
    name = variable.name.rpartition("/")[2].partition(":")[0].rstrip("_0123456789")
    return name in _ADAPTED and not variable.trainable


def owners_of(weights: Sequence[Any]) -> list[Any]:
    """The preprocessing layers that these belong to, in their order."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return []  # A layer cannot be adapted in a v1 graph.
    owners: dict[int, Any] = {}
    # A variable does not know its layer. The search is slow, so it is made only if it may succeed.
    if any(isinstance(one, tf.Variable) and _is_adapted(one) for one in weights):
        kinds = {kind for kind in set(map(type, gc.get_objects())) if _is_preprocessing(kind)}
        for layer in (one for one in gc.get_objects() if type(one) in kinds):
            owners |= {id(variable_behind(one)): layer for one in layer.weights}
    # Keras 2 lists a vocabulary among the weights, as an object that knows its layer.
    found = (owners.get(id(one), getattr(one, "_layer", None)) for one in weights)
    return list({id(layer): layer for layer in found if layer is not None}.values())


def _is_preprocessing(kind: type) -> bool:
    bases = (base.__module__.partition(".")[0] for base in kind.__mro__ if base.__name__ == "Layer")
    return any(base in ("keras", "tf_keras") for base in bases) and preprocessing.has_own_state(
        kind
    )


def _call(root_rank: int, process_set: ProcessSet) -> OpCall:
    set_id = id_of(process_set)
    return OpCall(BROADCAST, set_id, root_rank, key=key_for("broadcast", set_id))


def broadcast_layers(
    layers: list[Any], root_rank: int, process_set: ProcessSet, model: Any = None
) -> Any:
    """In a function, which holds the layers' state as constants, it can only compare that."""
    if tf.executing_eagerly():
        if changed := preprocessing.broadcast(layers, root_rank, process_set):
            if hasattr(model, "make_train_function"):
                preprocessing.forget_traces(model)
            warnings.warn(
                f"the layer '{changed[0].name}' was adapted to other data than the root's, and now "
                "has the root's state; a tf.function that has already called it keeps the old one",
                stacklevel=3,
            )
        return None
    with tf.init_scope():
        own = [zlib.crc32(preprocessing.as_bytes(layer)) for layer in layers]
    (roots,) = _ops.run(_call(root_rank, process_set), [tf.constant(own, tf.int64)])
    return [
        tf.debugging.assert_equal(
            roots[index],
            tf.constant(checksum, tf.int64),
            f"the layer '{layer.name}' was adapted to other data than the root's, which cannot be "
            "mended inside a tf.function; call broadcast_variables before the function is traced",
        )
        for index, (layer, checksum) in enumerate(zip(layers, own, strict=True))
    ]


def broadcast_table(table: Any, root_rank: int, process_set: ProcessSet) -> Any:
    """Loads the root's keys and values, as a checkpoint would. A static table must have them."""
    keys, values = (
        _any_shape.broadcast(_call(root_rank, process_set), own) for own in table.export()
    )
    handle = table.resource_handle
    return tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
