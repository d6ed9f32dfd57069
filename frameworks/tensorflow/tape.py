"""A gradient tape that reduces its gradients over the ranks."""

from typing import Any

import tensorflow as tf
from horovod.common.arguments import GradientOptions, read_groups, trainable_variables_of
from horovod.common.constants import Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._internals import unconverted
from horovod.tensorflow._optim.updater import Updater
from horovod.tensorflow.compression import Compression

__all__ = ["DistributedGradientTape", "PartialDistributedGradientTape"]


class _DistributedTape(tf.GradientTape):
    """It shares its state with the tape that it wraps, so either can record."""

    __slots__ = ("_original", "_updater")

    def __init__(self, tape: Any, options: GradientOptions) -> None:
        if not isinstance(tape, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {type(tape).__name__}")
        self._original: Any = tape._original if isinstance(tape, _DistributedTape) else tape
        self._updater = Updater(options)
        object.__setattr__(self, "__dict__", tape.__dict__)

    def register_local_source(self, source: Any) -> None:
        """Leaves a source's gradient unreduced."""
        self._updater.options.declare_local([source])

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        local = self._original.gradient(target, sources, output_gradients, unconnected_gradients)
        reduced = self._updater.reduce(tf.nest.flatten(local), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(local, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Two lists of (source, gradient) pairs: for the local sources, and for the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        local = set(map(id, self._updater.options.local_variables))
        return [p for p in pairs if id(p[0]) in local], [p for p in pairs if id(p[0]) not in local]

    # Jacobians stay local: the inherited methods would call our gradient() in a vectorized loop.
    def jacobian(self, *arguments: Any, **keywords: Any) -> Any:
        return self._original.jacobian(*arguments, **keywords)

    def batch_jacobian(self, *arguments: Any, **keywords: Any) -> Any:
        return self._original.batch_jacobian(*arguments, **keywords)


@unconverted
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A tape whose `gradient()` is averaged over the ranks, or reduced by `op`."""
    options = GradientOptions(
        compression, op, gradient_predivide_factor, sparse_as_dense,
        read_groups(groups, num_groups), process_set, device_dense, device_sparse,
        scale_local_gradients,
    )  # fmt: skip
    return _DistributedTape(gradtape, options)


@unconverted
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` that leaves the gradients of `local_layers` unreduced."""
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for variable in trainable_variables_of(local_layers):
        tape.register_local_source(variable)
    return tape
