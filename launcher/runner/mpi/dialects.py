"""How each family of mpirun is told what to do.

Our choices go into variables where there are any, and only if those are not set, so that the user's
own variables and --mpi-args win.
"""

import abc
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from horovod.common import util
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.placement.network import Links
from horovod.runner.process import limits

# `mpirun --version` uses no network, but its libraries may be on a slow file system.
_SECONDS_FOR_VERSION = 60

# The variables of the MPI job, if any, inside which this one is started.
_OUTER_JOB = re.compile(r"OMPI_COMM_WORLD_|PMI_|PMIX_(RANK|NAMESPACE|SERVER_)|MPI_LOCAL")
# The variables, which Kubeflow's operators set, that give mpirun its hosts and its remote shell.
_OTHER_HOSTS = re.compile(
    r"(OMPI|PRTE)_MCA_\w+_((rsh|ssh)_(agent|args)|default_hostfile)$|(I_MPI_)?HYDRA_HOST_FILE$"
)


@dataclass
class MpiPlacement:
    """Where mpirun is to start ranks, and how it gets there."""

    slots: dict[str, int]  # By host, in rank order.
    own_name: str  # The name of mpirun's host, which may have no slots.
    own_address: str | None  # Where the other hosts reach mpirun's, if known.
    shell: str  # The stand-in for ssh.
    make_file: Callable[[str], str]  # Writes text to a new file, and returns its path.


@dataclass
class Devices:
    """What MPI should use on one host."""

    interfaces: list[str]
    rdma_ports: list[str]


def _split(flag: str, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ValueError(f"{flag} is {text!r}: {str(error).lower()}") from None


def without_outer_job(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _OUTER_JOB.match(name)}


def without_other_hosts(environment: Mapping[str, str]) -> dict[str, str]:
    """Hides other hosts and shells from mpirun, which must use ours and our stand-in for ssh."""
    return {name: value for name, value in environment.items() if not _OTHER_HOSTS.match(name)}


def with_users_paths(given: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """Restores the user's search paths, in front of which Open MPI has put its own folders.

    Otherwise `python` would be the one in /usr/bin.
    """
    environment = dict(given)
    for name in ("PATH", "LD_LIBRARY_PATH"):
        if users.get(name) and given.get(name, "").endswith(f":{users[name]}"):
            added = given[name].removesuffix(f":{users[name]}")
            # Open MPI's library folders stay, at the end, since its libraries may be nowhere else.
            environment[name] = users[name] + ("" if name == "PATH" else f":{added}")
    return environment


class Dialect(abc.ABC):
    plugin: str  # The name of the core's plugin for this family's library.
    # The status with which its library ends a rank that has lost a connection.
    abort_status: int | None = None

    def __init__(self, program: str, spec: JobSpec) -> None:
        # mpirun looks for its daemon beside the path that it is run by.
        self.program = os.path.realpath(program)
        self._spec = spec
        self._users_flags = [
            *_split("--binding-args", spec.binding_args),
            *_split("--mpi-args", spec.mpi_args),
        ]

    def _user_gives(self, pattern: str) -> bool:
        return any(re.search(pattern, word) for word in self._users_flags)

    @abc.abstractmethod
    def command(self, placement: MpiPlacement) -> list[str]:
        """mpirun's command line, without the ranks' program."""

    @abc.abstractmethod
    def mpirun_variables(self, placement: MpiPlacement) -> dict[str, str]: ...

    @abc.abstractmethod
    def rank_variables(
        self, given: Mapping[str, str], devices: Devices | None, crowded: bool
    ) -> dict[str, str]:
        """What to add to those `given` by mpirun. A `crowded` host has more ranks than cores."""


class OpenMpi(Dialect):
    """Open MPI 4, whose runtime reads OMPI_MCA_*, and 5, whose runtime reads PRTE_MCA_*."""

    plugin = "openmpi"
    abort_status = 14  # MPI_ERR_UNKNOWN.

    def command(self, placement: MpiPlacement) -> list[str]:
        # Horovod's manual writes these with one dash, which version 5 takes for a program.
        users = [re.sub(r"^-(bind-to|map-by|rank-by)$", r"--\1", one) for one in self._users_flags]
        flags = ["-np", str(self._spec.size)]
        lines = [f"{name} slots={count}\n" for name, count in placement.slots.items()]
        if not self._spec.binding_args and not self._user_gives("bind|rankfile|cpu-(set|list)"):
            flags += ["--bind-to", "none"]
        if not self._user_gives("map-by|rankfile|rmaps|^--?(npernode|pernode|N)$"):
            # When it maps by slot, version 4 fills its own host first, wherever that is listed.
            in_sequence = placement.own_name in list(placement.slots)[1:]
            flags += ["--map-by", "seq" if in_sequence else "slot"]
            if in_sequence:
                lines = [f"{name}\n" * count for name, count in placement.slots.items()]
        flags += ["--hostfile", placement.make_file("".join(lines))]
        return [self.program, *flags, *users]

    def mpirun_variables(self, placement: MpiPlacement) -> dict[str, str]:
        variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        # PMIx's store in shared memory picks an impossible address with glibc 2.28 on a new kernel.
        variables["PMIX_MCA_gds"] = os.environ.get("PMIX_MCA_gds", "hash")  # noqa: SIM112
        for prefix, run_time, plm in (("OMPI", "orte", "rsh"), ("PRTE", "prte", "ssh")):
            parameters = {
                "plm": plm,
                f"plm_{plm}_agent": placement.shell,
                f"plm_{plm}_no_tree_spawn": "1",  # Only this host has the stand-in.
                f"plm_{plm}_pass_environ_mca_params": "0",  # The daemons have the user's already.
                f"{run_time}_keep_fqdn_hostnames": "1",
                "ras": "^slurm,lsf,tm,pbs,gridengine",  # The hosts have been chosen.
            }
            variables |= {f"{prefix}_MCA_{name}": value for name, value in parameters.items()}
        return variables

    def rank_variables(
        self, given: Mapping[str, str], devices: Devices | None, crowded: bool
    ) -> dict[str, str]:
        variables = _ucx_variables(devices)
        if devices and not any(name.startswith("OMPI_MCA_btl_tcp_if_") for name in given):
            variables["OMPI_MCA_btl_tcp_if_include"] = ",".join(devices.interfaces)
        if self._spec.tcp:
            variables |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^openib,uct,ofi,usnic"}
        if crowded:
            variables["OMPI_MCA_mpi_yield_when_idle"] = "1"
        return variables


class Hydra(Dialect):
    """The mpiexec of MPICH, MVAPICH and Intel MPI."""

    plugin = "mpich"

    def command(self, placement: MpiPlacement) -> list[str]:
        lines = "".join(f"{name}:{count}\n" for name, count in placement.slots.items())
        flags = ["-n", str(self._spec.size), "-machinefile", placement.make_file(lines)]
        flags += ["-bootstrap", "ssh", "-bootstrap-exec", placement.shell]
        if not self._user_gives("^-genv(all|none|list)$"):
            flags.append("-genvnone")  # Each host's variables are there already.
        if placement.own_address and not self._user_gives("^-(localhost|iface)$"):
            flags += [
                "-localhost",
                placement.own_address,
            ]  # The others may not know this one's name.
        return [self.program, *self._users_flags, *flags]

    def mpirun_variables(self, placement: MpiPlacement) -> dict[str, str]:
        variables = {"I_MPI_HYDRA_BRANCH_COUNT": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
        if not self._spec.binding_args:
            variables["I_MPI_PIN"] = "off"
        return variables

    def rank_variables(
        self, given: Mapping[str, str], devices: Devices | None, crowded: bool
    ) -> dict[str, str]:
        variables = _ucx_variables(devices)
        if devices:
            variables |= dict.fromkeys(("FI_TCP_IFACE", "FI_SOCKETS_IFACE"), devices.interfaces[0])
        if self._spec.tcp:
            variables |= {"UCX_TLS": "tcp,mm,self", "FI_PROVIDER": "tcp"}
        return variables


def _ucx_variables(devices: Devices | None) -> dict[str, str]:
    # UCX's `cma` transport aborts the process if the peer whose memory it reads has died.
    variables = {"UCX_TLS": "^cma"}
    if devices:
        variables["UCX_NET_DEVICES"] = ",".join(devices.interfaces + devices.rdma_ports)
    return variables


def choose_devices(asked: Sequence[str], hosts: Mapping[str, Links]) -> dict[str, Devices | None]:
    """For each host, the interfaces that were asked for; or None, which leaves the choice to MPI.

    An interface whose address several hosts share, such as docker0, is left out unless it was asked
    for: MPI would try to reach the other host through it, and hang. Raises ValueError.
    """
    counts = Counter(address for links in hosts.values() for address in {*links.addresses.values()})
    shared = {one for one, count in counts.items() if count > 1 and not one.startswith("127.")}
    chosen: dict[str, Devices | None] = {}
    for host, links in hosts.items():
        if asked:
            names = [name for name in asked if name in links.running]
        elif shared:
            names = [
                name
                for name, address in links.addresses.items()
                if name in links.running and address not in shared and name != "lo"
            ]
        else:
            names = []
        if asked and not names:
            raise ValueError(
                f"--network-interfaces names {', '.join(asked)}, and {host} has only "
                f"{', '.join(links.running)}"
            )
        chosen[host] = Devices(names, links.rdma_ports) if names else None
    return chosen


def locate_mpirun() -> str | None:
    beside = os.path.dirname(sys.executable)
    found = (
        shutil.which(name, path=path) for path in (None, beside) for name in ("mpirun", "mpiexec")
    )
    return next(filter(None, found), None)


def find_mpirun(spec: JobSpec) -> Dialect:
    """Raises ValueError if there is no mpirun, or it is of an unknown family."""
    if (program := locate_mpirun()) is None:
        beside = os.path.dirname(sys.executable)
        other_way = ", or pass --gloo" if util.gloo_built() else "; this build has no Gloo"
        raise ValueError(
            f"there is no mpirun or mpiexec on PATH or in {beside}; install one on every host, as "
            f"by `pip install 'horovod-ng[mpi]'` or `apt install openmpi-bin`{other_way}"
        )
    try:
        with limits.starting(program):
            version = subprocess.run(
                [program, "--version"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_SECONDS_FOR_VERSION,
                check=False,
            ).stdout
    except subprocess.TimeoutExpired:
        raise ValueError(f"`{program} --version` does not answer") from None
    if re.search("Open MPI|OpenRTE|Spectrum MPI", version):
        return OpenMpi(program, spec)
    if re.search(r"HYDRA|Intel\(R\) MPI", version):
        return Hydra(program, spec)
    raise ValueError(
        f"{program} is neither Open MPI's nor MPICH's Hydra: its --version says "
        f"{version.strip()[:200]!r}; put one of those first on PATH, or run the script with it "
        "directly"
    )
