"""What the elastic states of TensorFlow and Keras share."""

import warnings
from typing import Any

from horovod.common import collectives
from horovod.common.arguments import declared_local
from horovod.common.basics import rank
from horovod.common.elastic import ObjectState


def host_copy(value: Any) -> Any:
    """A copy of a NumPy value, which may share a variable's memory. A string needs none."""
    return value.copy() if hasattr(value, "copy") else value


class VariableState(ObjectState):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(collectives.broadcast_object, rank, **kwargs)
        self._registered: list[Any] = []

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable out of `sync()`, as an optimizer's local variables are."""
        self._registered.append(var)

    def _local_variables(self) -> list[Any]:
        return [*self._registered, *declared_local()]

    def on_reset(self) -> None:
        if self._local_variables() and not self._reset_callbacks:
            warnings.warn(
                "the workers have changed, and each keeps its own local variables; if those are "
                "shards, register a reset callback that loads this rank's",
                stacklevel=1,
            )
        super().on_reset()
