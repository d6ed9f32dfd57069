"""The variables that a rank is started with."""

import contextlib
import fnmatch
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

# These describe a machine or a login on it, so each host keeps its own.
_HOSTS_OWN = (
    *("HOSTNAME", "HOST", "HOME", "USER", "LOGNAME", "MAIL", "SHELL", "TMPDIR", "OLDPWD", "SHLVL"),
    *("_", "SSH_*", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "XDG_SESSION_*"),
    *(
        "DBUS_SESSION_BUS_ADDRESS",
        "KRB5CCNAME",
        "TMUX",
        "TMUX_PANE",
        "STY",
        "NVIDIA_VISIBLE_DEVICES",
    ),
    *("SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"),
    *("SLURM_TASK_PID", "SLURM_TOPOLOGY_ADDR*", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"),
)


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


def forwarded(environment: dict[str, str]) -> dict[str, str]:
    """The part of the launcher's environment that other hosts get."""
    return {
        name: value
        for name, value in environment.items()
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in _HOSTS_OWN)
    }


def with_python(environment: dict[str, str], python: str) -> dict[str, str]:
    """Where PATH would find the launcher's Python, it finds a host's own `python` first."""
    folders = environment.get("PATH", "").split(":")
    ours, theirs = os.path.dirname(sys.executable), os.path.dirname(python)
    if ours == theirs or ours not in folders:
        return environment
    folders.insert(folders.index(ours), theirs)
    return environment | {"PATH": ":".join(folders)}


def with_defaults(environment: dict[str, str], cores: int, slots: int) -> dict[str, str]:
    defaults = {
        # Otherwise each rank starts a thread for every core, and they all slow one another down.
        "OMP_NUM_THREADS": str(max(1, cores // slots)),
        # Otherwise a rank's lines reach the pipe only by the block, or never if it is killed.
        "PYTHONUNBUFFERED": "1",
    }
    return environment | {
        name: value for name, value in defaults.items() if not environment.get(name)
    }


def rank_environments(host_names: Sequence[str]) -> list[dict[str, str]]:
    """Each rank's place, given each rank's host. Ranks with one local rank are a cross group."""
    local_sizes = Counter(host_names)
    cross_sizes = Counter(local for size in local_sizes.values() for local in range(size))
    on_host: Counter[str] = Counter()
    in_group: Counter[int] = Counter()
    places = []
    for rank, name in enumerate(host_names):
        local_rank = on_host[name]
        place = {
            "RANK": rank,
            "SIZE": len(host_names),
            "LOCAL_RANK": local_rank,
            "LOCAL_SIZE": local_sizes[name],
            "CROSS_RANK": in_group[local_rank],
            "CROSS_SIZE": cross_sizes[local_rank],
            "HOSTNAME": name,
        }
        places.append({f"HOROVOD_{key}": str(value) for key, value in place.items()})
        on_host[name] += 1
        in_group[local_rank] += 1
    return places
