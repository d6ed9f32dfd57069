"""The two programs that mpirun starts for us. Each sends the launcher one `Request`."""

import os
import sys
from typing import NamedTuple

from horovod.runner.remote import agent
from horovod.runner.transport import sockets

SERVICE_VARIABLE = "HOROVOD_MPIRUN_ADDRESS"
MACHINE_VARIABLE = "HOROVOD_MPIRUN_MACHINE"
PYTHON_VARIABLE = "HOROVOD_MPIRUN_PYTHON"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")


class ShellRequest(NamedTuple):
    """From the stand-in for ssh. The launcher answers with the command's exit status."""

    words: list[str]  # ssh's options, a host and a command.


class RankArrival(NamedTuple):
    """From a rank's agent. The launcher answers by greeting the agent."""

    rank: int
    machine: int  # An index among the job's machines.


Request = ShellRequest | RankArrival


def _call(message: Request) -> int:
    try:
        launcher = sockets.dial(SERVICE_VARIABLE).detach()
    except (KeyError, OSError) as error:
        sys.exit(
            f"cannot reach horovodrun from {os.uname().nodename} ({error!r}); --mpi-args must not "
            "change mpirun's hosts, or how it reaches them"
        )
    sockets.send_message(launcher, message)
    return launcher


def remote_shell() -> None:
    """Stands in for ssh. The launcher runs the command over its own connection to the host."""
    launcher = _call(ShellRequest(sys.argv[1:]))
    try:
        sys.exit(sockets.read_json(launcher))
    except (EOFError, ConnectionError):  # The job is over.
        return


def rank() -> None:
    """Runs as mpirun's rank, and is the real rank's agent. That rank inherits MPI's descriptors."""
    names = [name for name in _RANK_VARIABLES if name in os.environ]
    if not names:
        sys.exit(f"this mpirun sets none of {', '.join(_RANK_VARIABLES)}")
    launcher = _call(RankArrival(int(os.environ[names[0]]), int(os.environ[MACHINE_VARIABLE])))
    agent.serve(launcher, launcher, pass_on_descriptors=True)
