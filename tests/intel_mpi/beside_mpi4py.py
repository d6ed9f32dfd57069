"""Gathers the ranks through both libraries. The argument names the one that starts MPI."""

import os
import sys

from horovod.common import basics, collectives

if sys.argv[1] == "horovod":
    basics.init()

from mpi4py import MPI

basics.init()
ours, theirs = collectives.allgather_object(basics.rank()), MPI.COMM_WORLD.allgather(basics.rank())
os.write(1, f"{ours} {theirs}\n".encode())
