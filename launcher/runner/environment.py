"""The variables that a rank is started with."""

import contextlib
import math
import os
import socket
from pathlib import Path


def usable_cores() -> int:
    """Physical cores that this process may run on, within its container's CPU quota."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    count = len(cores)
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # With no quota, the files are missing or say "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def shared_environment(size: int, settings: dict[str, str]) -> dict[str, str]:
    """This process's variables, the flags' settings, and defaults that suit `size` ranks."""
    environment = os.environ | settings
    defaults = {
        # Otherwise each rank starts a thread for every core, and they all slow one another down.
        "OMP_NUM_THREADS": str(max(1, usable_cores() // size)),
        # Otherwise a rank's lines reach the pipe only by the block, or never if it is killed.
        "PYTHONUNBUFFERED": "1",
    }
    return environment | {
        name: value for name, value in defaults.items() if not environment.get(name)
    }


def rank_environment(rank: int, size: int) -> dict[str, str]:
    return {
        "HOROVOD_RANK": str(rank),
        "HOROVOD_SIZE": str(size),
        "HOROVOD_LOCAL_RANK": str(rank),
        "HOROVOD_LOCAL_SIZE": str(size),
        "HOROVOD_CROSS_RANK": "0",
        "HOROVOD_CROSS_SIZE": "1",
        "HOROVOD_HOSTNAME": socket.gethostname(),
    }
