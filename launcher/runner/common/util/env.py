"""What a process can learn from its launcher's variables, before `init()`."""

import os

from horovod.runner.base.parse_util import quote, whole_number
from horovod.runner.placement.environment import forwarded
from horovod.runner.remote import kubexec
from horovod.runner.transport.sockets import KEY_VARIABLE

# Each launcher's variables for the rank and the size, and whether only a launcher sets them. A
# batch script has SLURM_PROCID, and RANK is a name that any program might use.
_LAUNCHERS = (
    ("HOROVOD_RANK", "HOROVOD_SIZE", True),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", True),
    ("PMI_RANK", "PMI_SIZE", True),
    ("RANK", "WORLD_SIZE", False),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", False),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", False),
)


def _number_in(variable: str) -> int:
    text = os.environ[variable]
    if (number := whole_number(text.strip())) is None:
        raise ValueError(f"{variable} is {quote(text)}; it must be a whole number")
    return number


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size; or 0 and 1, if no launcher has started it."""
    for rank, size, is_reserved in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return _number_in(rank), _number_in(size)
        if is_reserved and (rank in os.environ or size in os.environ):
            raise RuntimeError(f"only one of {rank} and {size} is set; set both, or neither")
    return 0, 1


def is_exportable(v: str) -> bool:
    """Whether a launcher may pass the variable of this name on to other hosts' command lines."""
    is_secret = v.lstrip("_") == KEY_VARIABLE
    return not (is_secret or v.startswith("BASH_FUNC_")) and bool(forwarded({v: ""}))


def is_kubeflow_mpi() -> bool:
    """Whether this is the launcher of Kubeflow's v1 MPIJob."""
    return kubexec.find_script() is not None
