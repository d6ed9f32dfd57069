"""Keeps gradients sparse under XLA, where every shape is fixed when a function is compiled.

Before each call the ranks meet on the host, and tell each other how many rows their sparse
gradients have. Each rank then gets a slot of the largest such number in a tensor that is otherwise
zeros, so that the allreduce gathers the rows. If the ranks' gradients are not of the same kinds,
or a rank stays away, they are sent dense. The outcome is an input of the function, and XLA compiles
it once for each outcome.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from horovod.common.collectives import gather_by_rank
from horovod.common.constants import WITHOUT_JOINED, YIELDING
from horovod.common.exceptions import OperationWithdrawn
from horovod.common.job import Job, place
from horovod.common.process_sets import ProcessSet
from horovod.tensorflow import _hooks

Rows = Callable[[], int | None]


def _meet(
    name: str, process_set: ProcessSet, kinds: object, rows: Sequence[Rows]
) -> tuple[int, ...]:
    """The number of slots, this rank's, and each gradient's slot size; or all zeros, for dense."""
    dense = (0,) * (2 + len(rows))
    if not Job.active:
        return dense
    own = kinds, [count() for count in rows]
    try:
        everyones = gather_by_rank(own, name, process_set, YIELDING | WITHOUT_JOINED)
    except OperationWithdrawn:
        return dense
    if any(theirs != kinds or not all(counts) for theirs, counts in everyones.values()):
        return dense
    sizes = map(max, zip(*(counts for _, counts in everyones.values()), strict=True))
    return len(everyones), list(everyones).index(place().rank), *sizes


class Slots:
    """The layout of one exchange's sparse gradients. `slices` has them by their positions."""

    def __init__(
        self,
        name: str,
        process_set: ProcessSet,
        kinds: object,
        slices: dict[int, Any],
        rows: Sequence[Rows],
    ) -> None:
        outcome = _hooks.before_each_call(
            (name, kinds, *(count() for count in rows)),
            lambda: _meet(name, process_set, kinds, rows),
            2 + len(rows),
        )
        self._count, self._own, *sizes = tf.unstack(outcome)
        self._slices, self._sizes = slices, dict(zip(slices, sizes, strict=True))
        self.is_agreed = self._count > 0

    def _dense_rows(self, source: Any) -> Any:
        return source.shape[0] * tf.cast(~self.is_agreed, tf.int32)

    def indices(self) -> Any:
        """What this rank adds to the sum that gathers all the gradients' indices."""
        parts = []
        for index, slices in self._slices.items():
            size, own = self._sizes[index], tf.cast(slices.indices, tf.int32)
            # The rest of a slot repeats an index, so that a lazy optimizer touches no other row.
            filled = tf.gather(own, tf.minimum(tf.range(size), tf.size(own) - 1))
            parts.append(tf.pad(filled, [[self._own * size, (self._count - self._own - 1) * size]]))
        return tf.concat(parts, 0)

    def values(self, index: int, source: Any) -> Any:
        """What this rank adds to the reduction of a gradient: its slot, or the dense gradient."""
        slices, size = self._slices[index], self._sizes[index]
        own = tf.cast(slices.indices, tf.int32)
        places = tf.where(self.is_agreed, self._own * size + tf.range(tf.size(own)), own)
        rows = self._count * size + self._dense_rows(source)
        return tf.math.unsorted_segment_sum(slices.values, places, rows)

    def result(self, index: int, source: Any, values: Any, all_indices: Any) -> Any:
        start = self._count * sum(size for one, size in self._sizes.items() if one < index)
        gathered = tf.slice(all_indices, [start], [self._count * self._sizes[index]])
        indices = tf.concat([gathered, tf.range(self._dense_rows(source))], 0)
        own = self._slices[index]
        return tf.IndexedSlices(values, tf.cast(indices, own.indices.dtype), own.dense_shape)
