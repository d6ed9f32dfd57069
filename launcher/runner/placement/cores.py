"""How many cores this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """Physical cores that this process may run on, within its CPU quotas."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    groups = ""
    with contextlib.suppress(OSError):
        groups = os.fsdecode(Path("/proc/self/cgroup").read_bytes())
    return min([len(cores), *quotas(groups, Path("/sys/fs/cgroup"))])


def quotas(groups: str, mount: Path) -> Iterator[int]:
    """The quota, in cores, of each cgroup that `groups` lists and of each of its ancestors.

    A container may have its own cgroup mounted as the root, so that the rest of the path is absent.
    """
    paths: dict[str, str] = {}
    for line in groups.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    version_1 = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    version_2 = "", ["cpu.max"]
    for controller, files in (version_1, version_2):
        group = PurePosixPath(paths.get(controller, "").lstrip("/"))
        for ancestor in (group, *group.parents):
            # With no quota, the files are missing or say "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((mount / controller / ancestor / one).read_text() for one in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
