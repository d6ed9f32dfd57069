"""The hosts that Slurm or LSF has given to the job that the launcher runs in."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from horovod.runner.base.parse_util import quote, read_text, whole_number
from horovod.runner.placement import allocated_gpus

# More than any cluster has, and few enough to expand at once.
_MOST_NODES = 1 << 18
_LSF_HOSTFILE_LIMIT = 64 << 20
# Slurm numbers its own steps (the batch script, salloc's shell) down from 2**32.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass
class _Allocation:
    """What a scheduler has granted. Each dict is keyed by host name."""

    scheduler: str
    tasks: dict[str, int]  # LSF calls them slots.
    cpus: dict[str, int]
    gpus: dict[str, int]
    own_name: str | None  # This host's name in the allocation, if known.


def allocated_size() -> int | None:
    """A rank for each allocated GPU, or else for each task. None outside an allocation."""
    if _is_task_of_srun():
        return _slurm_number("SLURM_GPUS_ON_NODE") or None
    found = _slurm_allocation() or _lsf_allocation()
    return None if found is None else sum(found.gpus.values()) or sum(found.tasks.values()) or None


def allocated_slots(size: int) -> dict[str, int] | None:
    """How many of `size` ranks each allocated host gets, or None outside an allocation."""
    if _is_task_of_srun():
        if (copies := _slurm_number("SLURM_STEP_NUM_TASKS")) > 1:
            raise ValueError(
                f"srun started this launcher {copies} times, and each would start a job of its "
                "own; run it once, without srun, or let srun start the script itself, or pass "
                f"-H localhost:{size} if separate jobs are what you want"
            )
        return {"localhost": size}
    if (found := _slurm_allocation() or _lsf_allocation()) is None:
        return None
    tasks, cpus, gpus = found.tasks, found.cpus, found.gpus
    if len(tasks) == 1:  # One host takes any number, as it does outside an allocation.
        return {"localhost" if name == found.own_name else name: size for name in tasks}
    # A host gets no more ranks than it has GPUs, if possible. Its count of tasks is no hard limit,
    # since a launcher's usual request is one task for each host, with many CPUs or GPUs.
    rooms = [{name: min(tasks[name], gpus[name]) for name in tasks}, gpus, tasks]
    widest = {name: max(tasks[name], cpus[name], gpus[name]) for name in tasks}
    room = next((room for room in rooms if size <= sum(room.values())), widest)
    return _spread(size, room, found.scheduler)


def _spread(size: int, room: dict[str, int], scheduler: str) -> dict[str, int]:
    """Deals ranks out as evenly as each host's room allows.

    A scheduler's count is often of cores, so filling hosts in turn would put every rank on the
    first one, and leave the other hosts' GPUs idle.
    """
    if size > sum(room.values()):
        raise ValueError(
            f"{size} processes were asked for, and the {scheduler} allocation has room for "
            f"{sum(room.values())} on its {len(room)} hosts; ask {scheduler} for more, "
            "or place them yourself with -H"
        )
    slots: Counter[str] = Counter()
    names = list(room)
    while size:
        names = [name for name in names if slots[name] < room[name]][:size]
        slots.update(names)
        size -= len(names)
    return dict(slots)


def _added_up(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for name, count in counts:
        total[name] += count
    return total


def _slurm_number(variable: str) -> int:
    """The number that a variable ends in, as in SLURM_GPUS=a100:6; or 0."""
    return whole_number(os.environ.get(variable, "").rpartition(":")[2]) or 0


def _slurm_allocation() -> _Allocation | None:
    groups = _slurm_number("SLURM_HET_SIZE")
    suffixes = [f"_HET_GROUP_{group}" for group in range(min(groups, _MOST_NODES))]
    if not suffixes or not _slurm_nodes(suffixes[0]):
        suffixes = [""]
    tasks: list[tuple[str, int]] = []
    cpus: list[tuple[str, int]] = []
    gpus: list[tuple[str, int]] = []
    for suffix in suffixes:
        if not (nodes := _slurm_nodes(suffix)):
            if not suffix:
                return None
            raise ValueError(f"SLURM_HET_SIZE is {groups}, but SLURM_JOB_NODELIST{suffix} is unset")
        group_tasks, group_cpus = _slurm_room(nodes, suffix)
        tasks += zip(nodes, group_tasks, strict=True)
        cpus += zip(nodes, group_cpus, strict=True)
        gpus += zip(nodes, _slurm_gpus(len(nodes), suffix), strict=True)
    listed = allocated_gpus.from_slurm() if len(tasks) > 1 or not gpus[0][1] else []
    exact = _added_up((node, count) for nodes, count in listed for node in _expand_nodes(nodes))
    by_node = {node: exact.get(node, count) for node, count in _added_up(gpus).items()}
    here = os.environ.get("SLURMD_NODENAME")
    return _Allocation("Slurm", _added_up(tasks), _added_up(cpus), by_node, here)


def _slurm_gpus(nodes: int, suffix: str) -> list[int]:
    """Estimates each node's GPUs. Slurm's variables give only the first node's and the total."""
    first = _slurm_number(f"SLURM_GPUS_ON_NODE{suffix}")
    first = first or _slurm_number(f"SLURM_GPUS_PER_NODE{suffix}")
    total = _slurm_number(f"SLURM_GPUS{suffix}")
    if total <= first or nodes == 1:
        return [first or total] * nodes
    known = [first] if first else []
    each, extra = divmod(total - first, nodes - len(known))
    return known + [each + (index < extra) for index in range(nodes - len(known))]


def _is_task_of_srun() -> bool:
    """Whether srun started this process as a task, rather than as a shell to type in."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    ordinary = bool(re.fullmatch(r"[0-9]{1,10}", step)) and int(step) < _FIRST_SPECIAL_STEP
    return ordinary and "SLURM_PTY_PORT" not in os.environ


def _slurm_nodes(suffix: str) -> list[str]:
    for variable in (f"SLURM_JOB_NODELIST{suffix}", f"SLURM_NODELIST{suffix}"):
        if text := os.environ.get(variable, "").strip():
            try:
                return _expand_nodes(text)
            except ValueError as error:
                raise ValueError(f"{variable} is {quote(text)}: {error}") from None
    return []


def _slurm_room(nodes: list[str], suffix: str) -> tuple[list[int], list[int]]:
    """For each node, the tasks that were asked for, and its CPUs."""
    tasks_variable = f"SLURM_TASKS_PER_NODE{suffix}"
    cpus_variable = f"SLURM_JOB_CPUS_PER_NODE{suffix}"
    tasks, cpus = _slurm_counts(tasks_variable), _slurm_counts(cpus_variable)
    # In a shell that srun started, the task counts are the shell's, and may cover fewer nodes.
    if len(tasks) != len(nodes) and "SLURM_PTY_PORT" in os.environ:
        tasks = []
    for variable, counts in ((tasks_variable, tasks), (cpus_variable, cpus)):
        if counts and len(counts) != len(nodes):
            raise ValueError(
                f"{variable} has counts for {len(counts)} nodes, and the allocation has "
                f"{len(nodes)}; name the hosts with -H"
            )
    tasks = tasks or cpus or [1] * len(nodes)
    return tasks, cpus or tasks


def _slurm_counts(variable: str) -> list[int]:
    """Expands a variable's counts: "2(x3),1" is 2, 2, 2, 1."""
    text = os.environ.get(variable, "").strip()
    counts: list[int] = []
    for item in text.split(",") if text else []:
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", item)
        if not match or len(counts) + int(match[2] or 1) > _MOST_NODES:
            raise ValueError(f"{variable} is {quote(text)}; it must be counts such as 2(x3),1")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _expand_nodes(text: str) -> list[str]:
    """n[01-02,7],r[1-2]x is n01, n02, n7, r1x, r2x. A name may have several brackets."""
    pattern = r"(?:[^][,\s]|\[[^][]*\])+"
    if re.sub(pattern, "", text).replace(",", "").strip():
        raise ValueError("its brackets do not match")
    nodes: list[str] = []
    for item in re.findall(pattern, text):
        pieces = re.split(r"\[(.*?)\]", item)
        choices = [_expand_ranges(one) if i % 2 else [one] for i, one in enumerate(pieces)]
        _check_node_count(len(nodes) + math.prod(map(len, choices)))
        nodes += map("".join, itertools.product(*choices))
    return nodes


def _expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for item in text.split(","):
        start, dash, end = item.partition("-")
        first, last = whole_number(start), whole_number(end if dash else start)
        if first is None or last is None or last < first:
            raise ValueError(f"{quote(item)} is not a number or a rising range")
        _check_node_count(len(numbers) + last - first + 1)
        numbers += (str(number).zfill(len(start)) for number in range(first, last + 1))
    return numbers


def _check_node_count(count: int) -> None:
    if count > _MOST_NODES:
        raise ValueError(f"it has more than {_MOST_NODES} nodes")


def _lsf_allocation() -> _Allocation | None:
    counts = _lsf_counts()
    # With IBM's Cluster System Management, the first slot is on a launch node that runs no ranks.
    has_launch_node = "CSM_ALLOCATION_ID" in os.environ and len(counts) > 1 and counts[0][1] == 1
    if not (slots := _added_up(counts[1:] if has_launch_node else counts)):
        return None
    first = next(iter(slots))
    gpus = dict.fromkeys(slots, allocated_gpus.from_lsf(first))
    # LSF runs the job's command on its first host.
    return _Allocation("LSF", slots, slots, gpus, None if has_launch_node else first)


def _lsf_counts() -> list[tuple[str, int]]:
    if text := os.environ.get("LSB_MCPU_HOSTS", "").strip():
        words = text.split()
        if len(words) % 2 or None in map(whole_number, words[1::2]):
            raise ValueError(
                f"LSB_MCPU_HOSTS is {quote(text)}; it must be a name and a count for each host"
            )
        return list(zip(words[::2], map(int, words[1::2]), strict=True))
    if path := os.environ.get("LSB_DJOB_HOSTFILE"):
        names = read_text(path, "hostfile in LSB_DJOB_HOSTFILE", _LSF_HOSTFILE_LIMIT).split()
    else:
        names = os.environ.get("LSB_HOSTS", "").split()
    return list(Counter(names).items())
