"""Initialization and shutdown, and this process's rank in the job."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from horovod.common import _core, communicators, membership, script_end, torchrun
from horovod.common import process_sets as sets
from horovod.common.job import Job, Place, place
from horovod.common.process_sets import ProcessSet, global_process_set


def init(
    comm: Iterable[int] | Any | None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
) -> None:
    """Joins the job that a launcher started, or forms a world of one. A second call is harmless.

    `comm` is this process's world, as a list of the launched ranks or as an mpi4py communicator;
    the default is all of them.
    `process_sets` must be the same on every rank. "dynamic" is accepted, though sets can always be
    added and removed later.
    """
    if is_initialized():
        return
    Job.process = os.getpid()
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(
                f"process_sets is {process_sets!r}; it must be a list of ProcessSet or 'dynamic'"
            )
        process_sets = None
    initial = [
        one if isinstance(one, ProcessSet) else ProcessSet(one)
        for one in process_sets or ()
        if one is not global_process_set
    ]
    listed = [one for one in initial if one.mpi_comm is None]
    if membership.is_elastic():
        if comm is not None or listed != initial:
            raise ValueError("an elastic job takes no comm, since the launcher chooses its ranks")
        membership.join(listed, is_starting=True)
        return
    mpi_comm = comm if communicators.is_communicator(comm) else None
    world = [] if comm is None or mpi_comm is not None else sets.read_ranks(comm, "comm")
    handle = None if mpi_comm is None else communicators.handle_of(mpi_comm)
    _core.init(world, [one.ranks for one in listed], handle, torchrun.store())
    communicators.remember_world(mpi_comm, world)
    Job.place = Place(*_core.place())
    sets.register_initial(listed)
    global_process_set.mpi_comm = mpi_comm
    Job.active = True
    Job.thread = threading.get_ident()
    communicators.warn_if_alone(size())
    try:
        for one in initial:
            if one.mpi_comm is not None:
                sets.add_process_set(one)
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Leaves the job, without waiting for the other ranks. `init()` may follow."""
    error = sys.exc_info()[1]  # Scripts call this in `finally`.
    leave(error if isinstance(error, Exception) else None)


def leave(error: BaseException | None) -> None:
    """Like `shutdown()`, and reports `error` to the other ranks as the reason."""
    if not Job.active:
        return
    Job.active = False
    Job.has_had_peers |= size() > 1
    reason = "" if error is None else script_end.describe(error)
    _core.shutdown(reason.encode(errors="backslashreplace"))
    ranks, Job.place = size(), None
    sets.register_initial([])
    communicators.warn_if_alone(ranks)  # mpi4py may have been imported after init().


script_end.watch(leave)
os.register_at_fork(after_in_child=lambda: setattr(Job, "active", False))


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` has not since."""
    return Job.place is not None


def rank() -> int:
    """This process's rank, from 0 to `size() - 1`."""
    return place().rank


def size() -> int:
    """The number of processes in the world."""
    return place().size


def local_rank() -> int:
    """This process's rank among those on its host, as the launcher counts them."""
    return place().local_rank


def local_size() -> int:
    """The number of processes on this host."""
    return place().local_size


def cross_rank() -> int:
    """This process's rank among those that have the same local rank."""
    return place().cross_rank


def cross_size() -> int:
    """The number of processes that have this local rank."""
    return place().cross_size


def is_homogeneous() -> bool:
    """Whether every host has the same number of processes."""
    return bool(place().is_homogeneous)


def gloo_enabled() -> bool:
    """Whether the job was bootstrapped without MPI, which Horovod calls the "Gloo controller"."""
    return is_initialized() and not mpi_enabled()


def mpi_enabled() -> bool:
    """Whether MPI is the controller, through which the job was bootstrapped."""
    return is_initialized() and _core.mpi_use()[0]


def mpi_threads_supported() -> bool:
    """Whether the MPI in use allows calls from several threads, so that a script may use it too."""
    place()
    if not mpi_enabled():
        raise ValueError(
            "MPI is not in use; start the job with `horovodrun --mpi` or with mpirun, or check "
            "mpi_enabled() before mpi_threads_supported()"
        )
    return _core.mpi_use()[1]


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts a timeline of all ranks, in a new file on rank 0's host. Only rank 0's call counts."""
    path = os.fsencode(file_path)
    if b"\0" in path:
        raise ValueError(f"file_path is {file_path!r}; it must not have a NUL in it")
    if not Job.is_alone:
        _core.start_timeline(path, bool(mark_cycles))


def stop_timeline() -> None:
    """Completes the timeline's file, if one is being written. Only rank 0's call counts."""
    _core.stop_timeline()


def _get_process_set_ids_and_ranks() -> dict[int, list[int]]:
    """Half-private in Horovod, where it is the only way to list the process sets."""
    found = global_process_set, *sets.all_by_id()
    return {one.process_set_id: list(one.ranks) for one in found if one.process_set_id is not None}
