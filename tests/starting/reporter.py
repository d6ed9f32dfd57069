"""A rank that joins its job. Rank 0 of each world prints a line of JSON on what all have found."""

import contextlib
import ctypes
import json
import os
import resource
import sys

from horovod.common import _core, basics
from horovod.common.collectives import allgather_object


def variable(name):
    """As a library sees it. os.environ does not show what C code has set."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    value = getenv(name.encode())
    return value and value.decode()


def main():
    basics.init(json.loads(sys.argv[1]) if sys.argv[1:] else None)
    # So large that MPI spreads it over every interface that it thinks it can use.
    assert len(set(allgather_object(bytes(4 << 20)))) == 1
    place = basics.local_rank(), basics.local_size(), basics.cross_rank(), basics.cross_size()
    libraries = set()
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps") as maps:
        libraries = {line.split()[-1] for line in maps if "/libmpi" in line}
    report = {
        "hosts": allgather_object(os.uname().nodename),
        "places": allgather_object(list(place)),
        "is_homogeneous": basics.is_homogeneous(),
        "mpi": basics.mpi_enabled(),
        "mpi_threads": basics.mpi_enabled() and basics.mpi_threads_supported(),
        "libraries": sorted(libraries),
        "settings": {
            name: allgather_object(_core.parse_setting(f"HOROVOD_{name}"))
            for name in ("FUSION_THRESHOLD", "CPU_OPERATIONS", "GPU_OPERATIONS", "AUTOTUNE")
        },
        "variables": {
            name: allgather_object(variable(name))
            for name in ("NCCL_SOCKET_IFNAME", "MV2_ENABLE_AFFINITY", "MPICH_MAX_THREAD_SAFETY")
        },
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }
    if basics.rank() == 0:
        os.write(1, f"report {json.dumps(report)}\n".encode())


if __name__ == "__main__":
    main()
