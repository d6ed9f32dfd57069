"""Subsets of the ranks that run collectives among themselves."""

import array
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from horovod.common import _core, communicators
from horovod.common.byte_collectives import gather
from horovod.common.exceptions import RanksTypeError
from horovod.common.job import Job, place


def read_ranks(ranks: Iterable[int], what: str) -> list[int]:
    """The ranks as plain ints, or an error that names `what`."""
    try:
        numbers = [operator.index(rank) for rank in ranks]
    except TypeError:
        raise RanksTypeError(f"{what} must be a list of ranks, not {ranks!r}") from None
    if any(not 0 <= rank < 2**31 for rank in numbers):
        raise ValueError(f"{what} is {numbers}; ranks run from 0 to size() - 1")
    return numbers


class ProcessSet:
    """Some of the world's ranks. Pass it to `init()` or `add_process_set()` before using it.

    With an mpi4py communicator, each rank passes its own part of a split; `ranks` is known once the
    set is registered.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        is_comm = communicators.is_communicator(ranks_or_comm)
        self.mpi_comm: Any = ranks_or_comm if is_comm else None
        self.ranks = [] if is_comm else sorted(read_ranks(ranks_or_comm, "a ProcessSet's argument"))
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """The number of ranks in the set, or None if it is not registered."""
        if self.process_set_id is None:
            return None
        place()  # Before init(), the global set has no size.
        return len(self.ranks)

    def rank(self) -> int | None:
        """This process's rank within the set, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {place().rank} is not part of {self}")
        return self.ranks.index(place().rank)

    def included(self) -> bool:
        """Whether this process is in the set."""
        return place().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        # An id means nothing in another job, so unpickling looks the set up by its ranks.
        return "global_process_set" if self is global_process_set else (find, (self.ranks,))


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_registered: dict[int, ProcessSet] = {}
# Sets made from a communicator with the same ranks as a registered set. They share that set's id.
_aliases: list[ProcessSet] = []
_private: dict[tuple[int, ...], ProcessSet] = {}


def find(ranks: list[int]) -> ProcessSet:
    """The registered set with these ranks, or else a new one."""
    return next((one for one in _registered.values() if one.ranks == ranks), ProcessSet(ranks))


def by_id(process_set_id: int) -> ProcessSet:
    if process_set_id not in _registered:
        raise ValueError(f"there is no process set {process_set_id}; has it been removed?")
    return _registered[process_set_id]


def all_by_id() -> list[ProcessSet]:
    """The sets in order of id, from 1. A removed set is represented by an empty one."""
    return [
        _registered.get(id) or ProcessSet([]) for id in range(1, max(_registered, default=0) + 1)
    ]


def register_initial(process_sets: Sequence[ProcessSet]) -> None:
    """Records the sets that `init()` has created, or none after `shutdown()`."""
    for process_set in (*_registered.values(), *_aliases, *_private.values()):
        process_set.process_set_id = None
    _registered.clear()
    _private.clear()
    _aliases.clear()
    global_process_set.mpi_comm = None
    global_process_set.ranks = list(range(Job.place.size)) if Job.place else []
    if Job.place and Job.is_alone:
        global_process_set.ranks = [Job.place.rank]
    for process_set_id, process_set in enumerate([global_process_set, *process_sets]):
        process_set.process_set_id = process_set_id
        _registered[process_set_id] = process_set


def _register(process_set: ProcessSet) -> None:
    # An elastic worker that is not connected yet only records the set. The others already have it.
    number = max(_registered) + 1 if Job.is_alone else _core.add_process_set(process_set.ranks)
    process_set.process_set_id = number
    _registered[number] = process_set


def private_set(ranks: Sequence[int]) -> ProcessSet:
    """A set with these ranks, which only its members need to create.

    It lasts until `shutdown()`.
    """
    process_set = ProcessSet(ranks)
    if process_set.ranks == global_process_set.ranks:
        return global_process_set
    key = tuple(process_set.ranks)
    if key not in _private:
        process_set.process_set_id = _core.add_private_process_set(key)
        _private[key] = process_set
    return _private[key]


def _of_all_ranks(numbers: list[int]) -> list[list[int]]:
    """The distinct non-empty lists of all ranks, sorted."""
    parts = gather(array.array("i", numbers).tobytes(), "horovod.process_set", global_process_set)
    return sorted(list(array.array("i", part)) for part in set(map(bytes, parts)) if part)


def _register_parts(own: ProcessSet) -> None:
    """Every rank must know every part of a split communicator, though it is in only one."""
    own.ranks = communicators.ranks_of(own.mpi_comm)
    for ranks in _of_all_ranks(own.ranks):
        part = find(ranks)
        if part.process_set_id is None:
            _register(own if ranks == own.ranks else part)
        elif ranks == own.ranks:
            own.process_set_id = part.process_set_id
            _aliases.append(own)


def add_process_set(process_set: ProcessSet | Iterable[int] | Any) -> ProcessSet:
    """Registers a set. Every rank of the world calls this, with the same sets in the same order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.process_set_id is not None:
        raise ValueError(f"{process_set} is already registered")
    if process_set.mpi_comm is None:
        _register(process_set)
    else:
        _register_parts(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Removes a set, on every rank of the world. False for the global set or an unknown one."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    own = process_set.process_set_id
    ids = [own] if own else []
    if process_set.mpi_comm is not None and Job.active and own != 0:
        ids = [theirs for (theirs,) in _of_all_ranks(ids)]
    for process_set_id in ids:
        if not Job.is_alone:
            _core.remove_process_set(process_set_id)
        for one in (_registered.pop(process_set_id), *_aliases):
            if one.process_set_id == process_set_id:
                one.process_set_id = None
    return bool(ids)
