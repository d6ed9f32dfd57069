"""Asks Slurm and LSF how many GPUs a job has on each host, which their variables do not say."""

import os
import re
import shutil
import subprocess

from horovod.runner.base.console import tell_user

_CSM_NODE_QUERY = "csm_node_attributes_query"
_CSM_FOLDER = "/opt/ibm/csm/bin"
# Slurm's own commands give up on a busy controller after 10 s.
_SECONDS_TO_ANSWER = 20


def _ask(program: str, *arguments: str) -> str:
    """The program's output. If it fails, this warns and returns an empty string."""
    try:
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        complaint = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        tell_user(
            f"warning: {program} did not say how many GPUs each host has, so the allocation's "
            f"variables place the ranks: {complaint or error}"
        )
        return ""


def _count_indices(text: str) -> int:
    """How many indices a list of ranges has: "0-2,5" has four."""
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", text)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)


def from_slurm() -> list[tuple[str, int]]:
    """Node lists such as n[1-2], each with the GPUs of one of its nodes. Empty if unknown."""
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    # In a job array, one task's job id is also the id of the whole array.
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{task}"
    if not job or (program := shutil.which("scontrol")) is None:
        return []
    details = _ask(program, "--details", "show", "job", job)
    found = []
    for nodes, resources in re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=.* GRES\w*=(\S*)", details):
        kinds = re.findall(r"(?:^|,)gpu(?::[^(,]*)?\((IDX|CNT):([^)]*)\)", resources)
        counts = (_count_indices(text) if form == "IDX" else int(text) for form, text in kinds)
        found.append((nodes, sum(counts)))
    return found


def from_lsf(host: str) -> int:
    """The GPUs of the first compute host, or 0. LSF's -gpu asks for as many on each."""
    program = shutil.which(_CSM_NODE_QUERY, path=f"{_CSM_FOLDER}:{os.environ.get('PATH', '')}")
    if program and "CSM_ALLOCATION_ID" in os.environ:
        attributes = _ask(program, "-n", host)
        if match := re.search(r"discovered_gpus:\s*([0-9]+)", attributes):
            return int(match[1])
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return sum(bool(re.match(r"\s*([0-9]|GPU-|MIG-)", device)) for device in devices)
