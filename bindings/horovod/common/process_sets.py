"""Subsets of the ranks that run collectives among themselves."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from horovod.common import _core
from horovod.common.job import Job, place


def read_ranks(ranks: Iterable[int], what: str) -> list[int]:
    """The ranks as plain ints, or an error that names `what`."""
    try:
        numbers = [operator.index(rank) for rank in ranks]
    except TypeError:
        raise TypeError(f"{what} must be a list of ranks, not {ranks!r}") from None
    if any(not 0 <= rank < 2**31 for rank in numbers):
        raise ValueError(f"{what} is {numbers}; ranks run from 0 to size() - 1")
    return numbers


class ProcessSet:
    """Some of the world's ranks. Pass it to `init()` or `add_process_set()` before using it."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        self.ranks = sorted(read_ranks(ranks_or_comm, "a ProcessSet's argument"))
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """How many ranks it has, or None if it is not registered."""
        if self.process_set_id is None:
            return None
        place()  # Before init(), the global set has no size.
        return len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in it, or None if it is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {place().rank} is not part of {self}")
        return self.ranks.index(place().rank)

    def included(self) -> bool:
        """Whether this process is in it."""
        return place().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        # An id means nothing in another job, so a copy is the set that has these ranks there.
        return "global_process_set" if self is global_process_set else (find, (self.ranks,))


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_registered: dict[int, ProcessSet] = {}


def find(ranks: list[int]) -> ProcessSet:
    """The registered set with these ranks, or else a new one."""
    return next((one for one in _registered.values() if one.ranks == ranks), ProcessSet(ranks))


def by_id(process_set_id: int) -> ProcessSet:
    if process_set_id not in _registered:
        raise ValueError(f"there is no process set {process_set_id}; has it been removed?")
    return _registered[process_set_id]


def register_initial(process_sets: Sequence[ProcessSet]) -> None:
    """Records the sets that `init()` has created, or none after `shutdown()`."""
    for process_set in _registered.values():
        process_set.process_set_id = None
    _registered.clear()
    global_process_set.ranks = list(range(Job.place.size)) if Job.place else []
    for process_set_id, process_set in enumerate([global_process_set, *process_sets]):
        process_set.process_set_id = process_set_id
        _registered[process_set_id] = process_set


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank of the world calls this, with the same sets in the same order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.process_set_id is not None:
        raise ValueError(f"{process_set} is already registered")
    process_set.process_set_id = _core.add_process_set(process_set.ranks)
    _registered[process_set.process_set_id] = process_set
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Removes a set, on every rank of the world. False for the global set or an unknown one."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    if not process_set.process_set_id:
        return False
    _core.remove_process_set(process_set.process_set_id)
    del _registered[process_set.process_set_id]
    process_set.process_set_id = None
    return True
