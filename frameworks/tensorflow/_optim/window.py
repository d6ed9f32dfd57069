"""Accumulates gradients over `backward_passes_per_step` passes. The sums are not checkpointed."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from horovod.tensorflow._optim.exchange import LocalGradient


def _zeroed(shape: Any, dtype: Any) -> Any:
    """A variable whose initializer need not be run, since a v1 script would not know to run it."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            return tf.Variable(tf.zeros(shape, dtype), trainable=False)
    with tf.init_scope():
        zeros = tf.zeros(shape, dtype)
        return tf.compat.v1.Variable(zeros, trainable=False, collections=[], use_resource=True)


def _add(variable: Any, value: Any) -> Any:
    """Adds `value` to the variable, which may be uninitialized, and returns the new value."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return tf.identity(variable.assign_add(value))
    is_set = tf.compat.v1.is_variable_initialized(variable)
    total = tf.cond(is_set, lambda: variable.read_value() + value, lambda: tf.identity(value))
    with tf.control_dependencies([variable.assign(total, read_value=False)]):
        return tf.identity(total)


_windows: "weakref.WeakSet[AccumulationWindow]" = weakref.WeakSet()


def empty_windows() -> list[Any]:
    """Drops the passes accumulated so far. In a v1 graph, returns the ops that do so."""
    variables = [
        variable
        for window in list(_windows)
        for group in (window._counts.values(), *(three[1:] for three in window._sums.values()))
        for variable in group
    ]
    return [one.assign(tf.zeros(one.shape, one.dtype), read_value=False) for one in variables]


class AccumulationWindow:
    def __init__(self, passes: int, averages: bool) -> None:
        self._passes, self._averages = passes, averages
        self._counts: dict[int, Any] = {}  # Pass counters, shared by variables applied together.
        self._sums: dict[int, tuple[Any, Any, Any]] = {}  # A source, its sum, and how many terms.
        _windows.add(self)

    def add(self, parts: Sequence[LocalGradient]) -> tuple[Any, list[LocalGradient]]:
        """Returns whether this pass is the last, and the sums so far."""
        passes = self._count_of([part.source for part in parts])
        totals = []
        for source, value, _ in parts:
            if id(source) not in self._sums:
                dtype = source.dtype.base_dtype
                self._sums[id(source)] = source, _zeroed(source.shape, dtype), _zeroed([], tf.int64)
            _, total, terms = self._sums[id(source)]
            term = (
                tf.zeros(total.shape, total.dtype) if value is None else tf.convert_to_tensor(value)
            )
            count = _add(terms, tf.constant(int(value is not None), tf.int64))
            # A v1 graph runs only what its results depend on.
            with tf.control_dependencies([count]):
                totals.append(
                    LocalGradient(source, _add(total, term), count > 0 if value is None else None)
                )
        with tf.control_dependencies([part.value for part in totals]):
            return tf.equal(_add(passes, tf.constant(1, tf.int64)) % self._passes, 0), totals

    def _count_of(self, sources: Sequence[Any]) -> Any:
        known = [self._counts[id(source)] for source in sources if id(source) in self._counts]
        count = known[0] if known else _zeroed([], tf.int64)
        self._counts |= dict.fromkeys(map(id, sources), count)
        return count

    def was_closed(self, sources: Sequence[Any]) -> Any:
        return tf.equal(self._count_of(sources) % self._passes, 0)

    def close(self, totals: Sequence[LocalGradient]) -> list[LocalGradient]:
        """Starts the next window, and returns what is to be reduced."""
        resets = [
            variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
            for part in totals
            for variable in self._sums[id(part.source)][1:]
        ]
        with tf.control_dependencies(resets):
            return [
                part._replace(
                    value=part.value / self._passes if self._averages else tf.identity(part.value)
                )
                for part in totals
            ]
