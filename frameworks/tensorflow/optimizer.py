"""The wrapper for `tf.compat.v1.train.Optimizer`. Keras's optimizers go to `horovod.keras`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from horovod.common.arguments import GradientOptions, read_groups
from horovod.common.constants import Adasum, Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._internals import unconverted
from horovod.tensorflow._optim.updater import Updater
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import SPARE_SLOTS
from horovod.tensorflow.mpi_ops import grouped_allreduce

_KEYS = tf.compat.v1.GraphKeys


class _StepsInGraph:
    """Keeps a graph's variables and collections as they would be with the plain optimizer.

    The step may be added twice, once in each branch of a tf.cond. A checkpoint must still load with
    or without the wrapper.
    """

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._scope = self._graph.get_name_scope()
        self._has_step = False

    @contextlib.contextmanager
    def adding_one(self) -> Iterator[None]:
        if tf.compat.v1.executing_eagerly_outside_functions():
            yield
            return
        variables = self._graph.get_collection_ref(_KEYS.GLOBAL_VARIABLES)
        train_ops = self._graph.get_collection_ref(_KEYS.TRAIN_OP)
        known, known_ops = len(variables), len(train_ops)
        with self._graph.name_scope(self._scope and f"{self._scope}/"):
            yield
        del train_ops[known_ops:]
        if self._has_step:
            self._graph.get_collection_ref(SPARE_SLOTS).extend(variables[known:])
            del variables[known:]
        self._has_step = True

    def as_one_op(self, done: Any, name: str | None) -> Any:
        op = tf.group(done, name=name)
        self._graph.add_to_collection(_KEYS.TRAIN_OP, op)
        return op


class _DistributedOptimizer(tf.compat.v1.train.Optimizer):
    def __init__(self, optimizer: Any, name: str, use_locking: bool, updater: Updater) -> None:
        super().__init__(use_locking, name)
        self._optimizer = optimizer
        self._updater = updater
        self._track_trackable(optimizer, "optimizer")

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable's gradient unreduced."""
        self._updater.options.declare_local([var])

    @unconverted
    def compute_gradients(self, *arguments: Any, **keywords: Any) -> list[tuple[Any, Any]]:
        pairs = self._optimizer.compute_gradients(*arguments, **keywords)
        variables = [variable for _, variable in pairs]
        reduced = self._updater.reduce([gradient for gradient, _ in pairs], variables)
        return list(zip(reduced, variables, strict=True))

    @unconverted
    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None, **keywords: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]

        steps = _StepsInGraph()

        def apply(gradients: list[Any]) -> Any:
            with steps.adding_one():
                final = list(zip(gradients, variables, strict=True))
                return self._step(final, global_step, keywords)

        def count_pass() -> Any:
            return None if global_step is None else global_step.assign_add(1)

        done = self._updater.update(
            [gradient for gradient, _ in pairs], variables, apply, count_pass
        )
        return None if tf.executing_eagerly() else steps.as_one_op(done, name)

    def _step(self, pairs: list[Any], global_step: Any, keywords: dict[str, Any]) -> Any:
        return self._optimizer.apply_gradients(pairs, global_step, **keywords)

    def get_slot(self, *arguments: Any, **keywords: Any) -> Any:
        return self._optimizer.get_slot(*arguments, **keywords)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _AdasumOptimizer(_DistributedOptimizer):
    """Takes a local step, and then combines the ranks' changes."""

    def _step(self, pairs: list[Any], global_step: Any, keywords: dict[str, Any]) -> Any:
        options = self._updater.options
        variables = [variable for _, variable in pairs]
        # Copy by adding 0: tf.identity may share the memory that the step then writes to.
        before = [tf.add(variable, 0) for variable in variables]
        with tf.control_dependencies(before):
            stepped = super()._step(pairs, global_step, keywords)
        with tf.control_dependencies([] if tf.executing_eagerly() else [stepped]):
            changes = [v.read_value() - old for v, old in zip(variables, before, strict=True)]
        combined = grouped_allreduce(
            changes, None, options.device_dense, "", options.compression, Adasum,
            process_set=options.process_set,
        )  # fmt: skip
        rows = zip(variables, before, combined, strict=True)
        return tf.group([variable.assign(old + change) for variable, old, change in rows])


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer, of `tf.compat.v1` or of Keras, that applies all ranks' average gradients."""
    options = GradientOptions(
        compression, op, gradient_predivide_factor, sparse_as_dense,
        read_groups(groups, num_groups), process_set, device_dense, device_sparse,
        scale_local_gradients, backward_passes_per_step, average_aggregated_gradients,
    )  # fmt: skip
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from horovod.keras._optimizer import distribute

        return distribute(optimizer, options)
    if isinstance(optimizer, _DistributedOptimizer):
        optimizer = optimizer._optimizer
    name = name or f"Distributed{type(optimizer).__name__}"
    updater = Updater(options, reduces=op != Adasum, has_sparse_kernels=False)
    kind = _AdasumOptimizer if op == Adasum else _DistributedOptimizer
    return kind(optimizer, name, use_locking, updater)
