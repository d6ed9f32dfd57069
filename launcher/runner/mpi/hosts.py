"""A job's machines as mpirun sees them: their names, our address, and where it put the ranks."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from horovod.runner.job.machines import Machine, host_names, is_another_login
from horovod.runner.placement import network
from horovod.runner.placement.environment import rank_environments
from horovod.runner.placement.hosts import Host


def name_of(machine: Machine) -> str:
    if machine.is_local:
        return machine.name
    # mpirun refuses an underscore or a colon. Any name will do, since only our stand-in for ssh
    # uses it.
    name = machine.hosts[0].name
    return "host-" + re.sub("[^a-zA-Z0-9]", "-", name) if re.search("[_:]", name) else name


def check_names(machines: list[Machine]) -> None:
    counts = Counter(map(name_of, machines))
    for machine in machines:
        name = name_of(machine)
        is_login = machine.hosts and is_another_login(machine.hosts[0])
        if not machine.is_local and (counts[name] > 1 or (is_login and network.is_this_host(name))):
            raise ValueError(
                f"mpirun tells hosts apart by name alone, and would ignore the user or port of "
                f"{name}; give it a name of its own in ~/.ssh/config, or pass --gloo"
            )


def merge_aliases(machines: list[Machine], here: Machine) -> None:
    """Merges the machines that turn out to be one host, where Open MPI 5 allows only one daemon."""
    firsts = {network.identity(): here}
    for machine in list(machines):
        if machine.info is not None and machine.info.identity is not None:
            first = firsts.setdefault(machine.info.identity, machine)
            if first is not machine:
                first.hosts += machine.hosts
                machines.remove(machine)


def own_address(machines: list[Machine], own: Collection[str]) -> str | None:
    """The address that every host sees our ssh come from, if it is our `own` and no gateway's."""
    seen = {
        machine.info.environment.get("SSH_CONNECTION", "").partition(" ")[0]
        for machine in machines
        if machine.info is not None
    }
    address = seen.pop() if len(seen) == 1 else ""
    return address if address in own and not network.is_plainly_this_host(address) else None


def places(hosts: list[Host], ranks: Mapping[Machine, list[int]]) -> list[dict[str, str]]:
    """Each rank's variables, from where mpirun has put it, which --mpi-args may have changed."""
    names = host_names(hosts)
    placed = {}
    for machine, arrived in ranks.items():
        slots = [names[host] for host in machine.hosts for _ in range(host.slots)]
        for index, rank in enumerate(arrived):
            placed[rank] = slots[index % len(slots)]
    return rank_environments([placed[rank] for rank in sorted(placed)])
