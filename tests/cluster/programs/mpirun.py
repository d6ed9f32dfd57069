"""The ranks of test_mpirun_launch.py, and scripts that start such jobs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from awaiting import until

import horovod


def show_what_has_arrived():
    value, path = sys.argv[1:]
    names = ["RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK"]
    names += ["HOSTNAME", "CONTROLLER", "RENDEZVOUS"]
    print(*(os.environ.get(f"HOROVOD_{name}") for name in names), os.uname().nodename, os.getcwd())
    print(os.environ["VALUE"] == value * 5000, repr(sys.stdin.read()), os.environ["HOME"])
    above = [" ".join(process.cmdline()) for process in psutil.Process().parents()]
    secrets = os.environ["HOROVOD_SECRET_KEY"], value
    print(any(word in line for line in above[:4] for word in secrets), len(os.sched_getaffinity(0)))
    assert os.environ["PATH"] == path, os.environ["PATH"]


def gather_and_fail(marks):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    print(world.allgather(os.environ["HOROVOD_RANK"]))
    world.barrier()
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    # MPI would abort a rank that was still in the barrier when rank 2 exits.
    Path(marks, str(world.rank)).touch()
    until(lambda: len(os.listdir(marks)) == 3)
    if world.rank == 2:
        os._exit(7)
    time.sleep(300)


def run_a_function_here():
    def work():
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)

    print(horovod.run(work, num_proc=3, mpi_args="-bind-to none"))


def run_a_function_that_fails_on_node2():
    def work():
        return 1 / (os.uname().nodename != "node2")

    horovod.run(work, num_proc=2, hosts="node1,node2", use_mpi=True, mpi_args="--quiet")


def show_what_the_flags_have_set():
    names = ["HOROVOD_LOCAL_RANK", "X", "OMPI_MCA_pml", "OMPI_MCA_btl_tcp_if_include"]
    print(os.uname().nodename, *map(os.environ.get, names), len(os.sched_getaffinity(0)))
