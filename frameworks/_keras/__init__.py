"""Horovod's half-private module under both of its Keras interfaces, which other libraries call."""

from collections.abc import Callable, Iterable
from typing import Any

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.keras import _api


def create_distributed_optimizer(
    keras: Any,
    optimizer: Any,
    name: str | None,
    device_dense: str,
    device_sparse: str,
    compression: Any,
    sparse_as_dense: bool,
    gradient_predivide_factor: float,
    op: int,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    return _api.DistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients, 0,
        groups, process_set, scale_local_gradients,
    )  # fmt: skip


def load_model(
    keras: Any,
    wrap_optimizer: Callable[[type], Callable[..., Any]],
    filepath: Any,
    custom_optimizers: Iterable[type] | None,
    custom_objects: dict[str, Any] | None,
    legacy_opts: bool = False,
) -> Any:
    """`wrap_optimizer` takes an optimizer's class, and returns what makes a wrapped one."""
    model = _api.load_plain_model(filepath, custom_optimizers, custom_objects, legacy_opts)
    if (saved := getattr(model, "optimizer", None)) is not None:
        made = wrap_optimizer(type(saved))(**saved.get_config())
        vars(made).update(vars(saved))  # It takes over the slots and the step count.
        model.optimizer, model.train_function = made, None
    return model


def _without_backend(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda backend, *arguments, **keywords: function(*arguments, **keywords)


allgather = _without_backend(_api.allgather)
allreduce = _without_backend(_api.allreduce)
broadcast = _without_backend(_api.broadcast)
broadcast_global_variables = _without_backend(_api.broadcast_global_variables)
reducescatter = _without_backend(_api.reducescatter)
