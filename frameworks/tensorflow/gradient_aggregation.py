"""`backward_passes_per_step` for copies of Horovod's optimizer, which bring their own reduction."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from horovod.common.arguments import check_passes
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._call import id_of
from horovod.tensorflow._internals import unconverted, variable_behind
from horovod.tensorflow._optim.exchange import LocalGradient
from horovod.tensorflow._optim.updater import after
from horovod.tensorflow._optim.window import AccumulationWindow
from horovod.tensorflow.mpi_ops import size_op


class LocalGradientAggregationHelper:
    """Adds up dense gradients, and calls `allreduce_func(grads, vars)` at every last pass."""

    _OPTIMIZER_TYPE_KERAS = "optimizer_type_keras"
    _OPTIMIZER_TYPE_LEGACY = "optimizer_type_legacy"

    def __init__(
        self,
        backward_passes_per_step: int,
        allreduce_func: Callable[..., Sequence[Any]],
        sparse_as_dense: bool,
        average_aggregated_gradients: bool,
        rank: int = 0,
        optimizer_type: str = "optimizer_type_keras",
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        name: str = "",
    ) -> None:
        self.backward_passes_per_step = check_passes(backward_passes_per_step)
        self._window = AccumulationWindow(backward_passes_per_step, average_aggregated_gradients)
        self._reduce, self._process_set = allreduce_func, process_set
        self._scales_local = scale_local_gradients
        self._local: list[Any] = []
        self._sources: list[Any] = []

    @property
    def counter(self) -> Any:
        """How many passes there have been since the last reduction."""
        return self._window.counter

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable's gradient unreduced."""
        self._local.append(variable_behind(var))

    def _close(self, totals: list[LocalGradient]) -> list[Any]:
        local = set(map(id, self._local))
        parts = self._window.close(totals)
        shared = [part for part in parts if id(part.source) not in local]
        reduced = iter(self._reduce([p.value for p in shared], [p.source for p in shared]))
        size = size_op(id_of(self._process_set)) if local and self._scales_local else 1
        return [
            p.value / tf.cast(size, p.value.dtype) if id(p.source) in local else next(reduced)
            for p in parts
        ]

    @unconverted
    def compute_gradients(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        """The reduced sums at a last pass, and the local sums before it."""
        pairs = zip(map(variable_behind, vars), grads, strict=True)
        parts = [LocalGradient(*pair) for pair in pairs if pair[1] is not None]
        self._sources = [part.source for part in parts]
        is_due, totals = self._window.add(parts, keeps_sparse=False)
        sums = [part.value for part in totals]
        results = iter(tf.nest.flatten(tf.cond(is_due, lambda: self._close(totals), lambda: sums)))
        return [None if gradient is None else next(results) for gradient in grads]

    @unconverted
    def apply_gradients(
        self, apply_grads_closure: Callable[[], Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the closure after a last pass. Before it, only counts the pass as an iteration."""

        def count() -> Any:
            counters = getattr(optimizer, "iterations", None), kwargs.get("global_step")
            return after([one.assign_add(1) for one in counters if one is not None])

        # A v1 graph has no order of its own. An iterator is left for the closure to read.
        pairs = args[0] if args and isinstance(args[0], Sequence) else ()
        gradients = [gradient for gradient, _ in pairs if gradient is not None]
        with tf.control_dependencies(gradients):
            is_due = self._window.was_closed(self._sources)
        return tf.cond(is_due, lambda: after(apply_grads_closure()), count)
