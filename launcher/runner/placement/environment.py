"""The variables that a rank is started with."""

import fnmatch
import os
import sys
from collections import Counter
from collections.abc import Collection, Sequence

# These describe a machine or a login on it, so each host keeps its own.
_HOSTS_OWN = (
    *("HOSTNAME", "HOST", "HOME", "USER", "LOGNAME", "MAIL", "SHELL", "TMPDIR", "OLDPWD", "SHLVL"),
    *("_", "SSH_*", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "XDG_SESSION_*"),
    *("DBUS_SESSION_BUS_ADDRESS", "KRB5CCNAME", "TMUX", "TMUX_PANE", "STY", "K_MPI_JOB_ROLE"),
    # Which accelerators a process may use: CUDA's, HIP's and ROCR's, and with a prefix, as in
    # APPTAINERENV_CUDA_VISIBLE_DEVICES, or a suffix, as in LSF's CUDA_VISIBLE_DEVICES_ORIG.
    *("*_VISIBLE_DEVICES*", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "NVIDIA_DRIVER_CAPABILITIES"),
    *("HABANA_VISIBLE_MODULES", "NEURON_RT_VISIBLE_CORES", "TPU_VISIBLE_CHIPS"),
    *("SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"),
    *("SLURM_TASK_PID", "SLURM_TOPOLOGY_ADDR*", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_SHARDS_ON_NODE"),
)


def forwarded(environment: dict[str, str]) -> dict[str, str]:
    """The part of the launcher's environment that other hosts get."""
    return {
        name: value
        for name, value in environment.items()
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in _HOSTS_OWN)
    }


def with_python(environment: dict[str, str], python: str) -> dict[str, str]:
    """Puts a host's own `python` on PATH, just ahead of the launcher's Python."""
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


def with_nccl_interfaces(environment: dict[str, str], present: Collection[str]) -> dict[str, str]:
    """Gives NCCL the names from --network-interfaces. `present` is the host's interfaces."""
    names = environment.get("HOROVOD_GLOO_IFACE", "").replace(",", " ").split()
    if not names or environment.get("NCCL_SOCKET_IFNAME"):
        return environment
    # NCCL takes each name for a prefix, unless the list starts with "=".
    is_prefix = any(other.startswith(tuple(names)) for other in present if other not in names)
    return environment | {"NCCL_SOCKET_IFNAME": "=" * is_prefix + ",".join(names)}


def rank_environments(host_names: Sequence[str]) -> list[dict[str, str]]:
    """Each rank's HOROVOD_RANK and related variables, given each rank's host.

    The ranks that share a local rank form one cross-host group.
    """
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
