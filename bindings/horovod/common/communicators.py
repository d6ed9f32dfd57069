"""Translates mpi4py communicators to ranks, without importing mpi4py, which would start MPI."""

import sys
import warnings
from typing import Any

from horovod.common import _core


class _Launched:
    group: Any = None  # The group of init()'s communicator; None for MPI_COMM_WORLD.
    chosen: tuple[int, ...] = ()  # The ranks of that group that form the world; empty if all do.


def _mpi() -> Any:
    return sys.modules.get("mpi4py.MPI")


def is_communicator(value: object) -> bool:
    return _mpi() is not None and isinstance(value, _mpi().Comm)


def handle_of(comm: Any) -> int:
    """The communicator's Fortran handle, which is what the core takes."""
    if comm == _mpi().COMM_NULL:
        raise ValueError("comm is MPI.COMM_NULL; do not call init() on a rank that is in no world")
    if not _mpi().Is_initialized() or _mpi().Is_finalized():
        raise ValueError(
            "comm is an MPI communicator, but MPI is not running; call MPI.Init() first"
        )
    return int(comm.py2f())


def remember_world(comm: Any, chosen: list[int]) -> None:
    # Keep the group, since the script may free the communicator.
    _Launched.group = None if comm is None else comm.Get_group()
    _Launched.chosen = tuple(chosen)


def warn_if_alone(size: int) -> None:
    """Warns if COMM_WORLD has only this rank. Scripts expect all, as Horovod defaults to mpirun."""
    mpi = _mpi()
    running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    if running and size > 1 and mpi.COMM_WORLD.Get_size() == 1:
        warnings.warn(
            f"mpi4py's COMM_WORLD has one rank, and this job has {size}; if the script uses mpi4py "
            "between ranks, start it with `horovodrun --mpi` or with mpirun",
            RuntimeWarning,
            stacklevel=1,
        )


def ranks_of(comm: Any) -> list[int]:
    """The ranks of the world that are in `comm`, ascending. It waits for no other rank."""
    mpi = _mpi()
    if not _core.mpi_use()[0]:
        raise ValueError(
            "a ProcessSet was given an MPI communicator, but the ranks did not meet through MPI; "
            "start the job with `horovodrun --mpi` or with mpirun, or list the set's ranks"
        )
    if comm == mpi.COMM_NULL:
        return []
    whole = mpi.COMM_WORLD.Get_group() if _Launched.group is None else _Launched.group
    launched = mpi.Group.Translate_ranks(comm.Get_group(), list(range(comm.Get_size())), whole)
    world = {rank: at for at, rank in enumerate(_Launched.chosen or range(whole.Get_size()))}
    if any(rank not in world for rank in launched):
        raise ValueError("a ProcessSet's communicator has ranks that init()'s comm does not")
    return sorted(world[rank] for rank in launched)
