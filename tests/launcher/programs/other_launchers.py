"""What test_other_launchers.py starts: `python other_launchers.py FUNCTION ARGUMENTS`.

Importing mpi4py's MPI starts MPI, so each function does that at the moment that it is about.
"""

import ctypes
import importlib
import os
import sys
import time
from pathlib import Path

from horovod.common.basics import (
    gloo_enabled,
    init,
    local_rank,
    mpi_enabled,
    mpi_threads_supported,
    rank,
    shutdown,
    size,
)
from horovod.common.collectives import allgather_object as gather
from horovod.common.collectives import barrier
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def places():
    init()
    say(gather((rank(), local_rank(), size())), mpi_enabled(), gloo_enabled())


def places_the_second_time():
    init()
    shutdown()
    places()


def places_with_rank_0_late():
    time.sleep(0.5 if os.environ["SLURM_PROCID"] == "0" else 0)
    places()


def places_with_torchruns_variables_copied():
    os.environ.update(WORLD_SIZE="2", RANK=os.environ["PMI_RANK"])
    places()


def import_mpi4py_afterwards():
    for _ in range(2):
        shutdown()
        init()
    from mpi4py import MPI

    assert mpi_threads_supported() and MPI.COMM_WORLD.allgather(rank()) == [0, 1, 2]
    places()


def communicators():
    from mpi4py import MPI

    world, me = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    half = world.Split(me % 2, -me)
    init(comm=half)
    halves = gather(me)
    shutdown()

    own, whole = ProcessSet(half), ProcessSet(world)
    init(comm=world.Dup(), process_sets=[own, ProcessSet([0, 1]), whole])
    assert own.mpi_comm is half and own.included() and whole.size() == 4
    assert global_process_set.mpi_comm.size == 4 and not remove_process_set(global_process_set)
    in_sets = gather(me, process_set=own), gather(me, process_set=whole)
    assert remove_process_set(own) and own.process_set_id is None
    assert add_process_set([1, 3]).size() == 2  # Both parts have gone, on every rank.
    three = add_process_set(world.Split(MPI.UNDEFINED if me == 0 else 0))
    assert three.size() == (None if me == 0 else 3)
    assert me == 0 or gather(me, process_set=three) == [1, 2, 3]
    assert remove_process_set(three)
    say(me, halves, *in_sets)


def finalize_mpi():
    init()
    from mpi4py import MPI

    say(gather(mpi_threads_supported()))
    MPI.Finalize()


def rank_1_raises():
    init()
    if rank() == 1:
        raise ZeroDivisionError
    time.sleep(1000)


def wait_in_vain(others):
    """The other ranks stay "idle", or each starts a world "alone"."""
    own = int(os.environ["PMI_RANK"])
    if others == "alone":
        init([own])
    if own:
        time.sleep(1000)
    if others == "alone":
        shutdown()
    os.environ["HOROVOD_START_TIMEOUT"] = "0.5"
    init([0, 1])


def start_both(first):
    if first == "horovod":
        init()
    importlib.import_module("mpi4py.MPI")
    if first == "mpi4py":
        init()


def init_with(communicator, role):
    from mpi4py import MPI

    comm = getattr(MPI, communicator)
    init(comm) if role == "world" else init(process_sets=[ProcessSet(comm)])


def beside_torch(order):
    import torch
    import torch.distributed as dist

    os.environ.update(GLOO_SOCKET_IFNAME="lo", HOROVOD_CPU_OPERATIONS="gloo")
    if order == "after":
        # As in a C++ program, where LibTorch's own Gloo comes before the system's.
        ctypes.CDLL(os.path.dirname(torch.__file__) + "/lib/libtorch_cpu.so", ctypes.RTLD_GLOBAL)
        dist.init_process_group("gloo")
    init()
    shutdown()
    init()
    if order == "before":
        dist.init_process_group("gloo")
    total = torch.tensor([rank() + 1])
    dist.all_reduce(total)
    say(gather((rank(), dist.get_rank())), total.item())
    dist.destroy_process_group()  # Nothing else holds the group, so this ends Gloo's threads.


def affinity_of_the_engine():
    def is_ours(task):
        return Path(f"/proc/self/task/{task}/comm").read_text() == "horovod\n"

    init()
    barrier()
    while not (ours := list(filter(is_ours, os.listdir("/proc/self/task")))):
        time.sleep(0.01)
    say(os.sched_getaffinity(int(ours[0])))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
