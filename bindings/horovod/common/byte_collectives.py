"""Collectives on bytes, which those on objects and the process sets are built on."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NoReturn, Protocol

from horovod.common import _core
from horovod.common._core import Handle
from horovod.common.constants import ALLGATHER, WAIT_FOLLOWS


class Registered(Protocol):
    process_set_id: int | None


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"expected bytes, not {type(value).__name__}")


_bridge = _core.Bridge(bytes, _refuse, None)


def run(
    collective: int,
    data: bytes | bytearray | None,
    name: str | None,
    process_set: Registered,
    *,
    argument: int | None = None,
    flags: int = 0,
    finish: Callable[[Handle], Any] | None = None,
) -> Any:
    """A collective on bytes, in place. `argument` is its root or its op."""
    flags |= WAIT_FOLLOWS
    return _bridge.submit(
        collective, data, None, name, process_set, argument, 1.0, 1.0, flags, None, finish
    ).wait()


def gather(
    data: bytes, name: str | None, process_set: Registered, flags: int = 0
) -> list[memoryview]:
    """Each member's `data`, in rank order."""

    def cut(handle: Handle) -> list[memoryview]:
        whole = memoryview(handle.take_bytes(0))
        return [whole[a:b] for a, b in pairwise(accumulate(handle.received_rows(0), initial=0))]

    parts: list[memoryview] = run(ALLGATHER, data, name, process_set, flags=flags, finish=cut)
    return parts
