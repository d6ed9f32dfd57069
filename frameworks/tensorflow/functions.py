"""Giving every rank the root's variables, and sending Python objects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import tensorflow as tf
from horovod.common import collectives, preprocessing
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.replicas import compare_variables, describe
from horovod.tensorflow import _layers
from horovod.tensorflow._internals import unconverted, variable_behind
from horovod.tensorflow._optim.buckets import by_size
from horovod.tensorflow._reductions import on_device
from horovod.tensorflow.mpi_ops import broadcast_

__all__ = [
    "BroadcastGlobalVariablesHook", "allgather_object", "broadcast_global_variables",
    "broadcast_object", "broadcast_object_fn", "broadcast_variables", "check_replicas",
]  # fmt: skip

# A broadcast's result takes extra memory until it is assigned, so its size is limited.
_BYTES_AT_ONCE = 64 << 20

# A v1 graph's collection of the slots of variables for which only other ranks may have a gradient.
# These slots are not global variables, so that checkpoints leave them out.
SPARE_SLOTS = "horovod_spare_slots"


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives the variables the root's values. In a graph, returns the op that does so.

    The list may have lookup tables too. Pass a Keras model in its place to send the weights with
    the lookup layers' vocabularies, which are not variables in Keras 3. `inplace` is unused.
    """
    model = variables if hasattr(variables, "weights") else None
    given = [variable_behind(one) for one in getattr(variables, "weights", variables)]
    tables = [one for one in given if hasattr(one, "resource_handle")]
    # The rest are Keras 2's vocabularies, which go with their layers.
    targets = [one for one in given if not hasattr(one, "resource_handle") and _is_variable(one)]
    layers = _layers.owners_of(given) if model is None else preprocessing.layers_of(model)
    if tf.executing_eagerly():
        kinds = describe(targets) + [f"a {type(one).__name__}" for one in (*tables, *layers)]
        collectives.require_same(kinds, "broadcast_variables", None, process_set)
    # The layers go first, since each finds out by its variables whether it has changed.
    assignments = (
        [_layers.broadcast_layers(layers, root_rank, process_set, model)] if layers else []
    )
    assignments += [_layers.broadcast_table(table, root_rank, process_set) for table in tables]
    assignments += [
        tf.group(broadcast_([targets[index] for index in part], root_rank, None, process_set))
        for part in by_size(targets, range(len(targets)), _BYTES_AT_ONCE)
    ]
    return None if tf.executing_eagerly() else tf.group(assignments)


def _is_variable(weight: Any) -> bool:
    if not hasattr(weight, "assign") and not hasattr(weight, "get_tensors"):
        raise TypeError(f"variables has a {type(weight).__name__}, which is not a variable")
    return hasattr(weight, "assign")


def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raises on every rank, naming the first variable and rank that differ, unless all are equal.

    For a model, it compares the weights and vocabularies bit for bit, except an optimizer's local
    variables, and batch normalization's moving statistics, which each rank takes from its own data.
    For a list or dict, it compares every variable.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("check_replicas reads the variables at once; call it outside any graph")
    compare_variables(model, lambda one: np.asarray(variable_behind(one)), process_set)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that gives all of a `tf.compat.v1` graph's global variables the root's values."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "there are no global variables in eager mode; call "
            "broadcast_variables(model.variables, root_rank)"
        )
    spare = tf.compat.v1.get_collection(SPARE_SLOTS)
    variables = sorted([*tf.compat.v1.global_variables(), *spare], key=lambda one: one.name)
    with tf.control_dependencies([slot.initializer for slot in spare]):
        return broadcast_variables(variables, root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables once a session has initialized or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with on_device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


@unconverted
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj`, which must be picklable, at once. `session` is unused."""
    return collectives.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object`, with every argument but the object bound."""
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


@unconverted
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns every rank's `obj`, which must be picklable, at once. `session` is unused."""
    return collectives.allgather_object(obj, name, process_set)
