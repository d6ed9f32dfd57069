"""Keeps a script from freeing memory that a pending operation uses.

Holding a tensor's storage does not hold its memory, which `resize_()` and `share_memory_()` free.
PyTorch has no hook for those, so they are wrapped.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from horovod.common import _core
from torch import Tensor, UntypedStorage

_SECONDS_BETWEEN_POLLS = 0.0005


def _addresses(held: object) -> Iterator[int]:
    if isinstance(held, tuple | list):
        for one in held:
            yield from _addresses(one)
    elif isinstance(held, UntypedStorage):
        yield held.data_ptr()
    elif isinstance(held, Tensor):
        # A tensor that has no memory of its own raises, and cannot be in an operation.
        try:
            yield held.untyped_storage().data_ptr()
        except (RuntimeError, NotImplementedError):
            return


def _wait_until_unused(memory: Tensor | UntypedStorage) -> None:
    lent, pending = _core.lent_memory(), _core.pending_memory(False)
    if not (lent or pending) or not (address := next(_addresses(memory), 0)):
        return
    if address in _addresses([one for one in lent if isinstance(one, UntypedStorage)]):
        raise RuntimeError(
            "this gradient's memory cannot be resized or freed, since the optimizer is reducing "
            "it; set the parameter's `.grad` to None or to another tensor instead"
        )
    while address in _addresses(pending):
        time.sleep(_SECONDS_BETWEEN_POLLS)
        pending = _core.pending_memory(True)


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def waiting(self: Tensor | UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        _wait_until_unused(self)
        return method(self, *args, **kwargs)

    return waiting


def guard_resizing() -> None:
    for owner, names in (
        (UntypedStorage, ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")),
        (Tensor, ("resize_", "resize_as_")),
    ):
        for name in names:
            setattr(owner, name, _waiting(getattr(owner, name)))
