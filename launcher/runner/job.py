"""Runs a command as the ranks of one job, and sees it to its end."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence

from horovod.common import membership
from horovod.runner import descriptors, machines, sites, sockets, status
from horovod.runner.ending import await_ending
from horovod.runner.environment import (
    forwarded,
    rank_environments,
    with_defaults,
    with_nccl_interfaces,
    with_python,
)
from horovod.runner.machines import Machine
from horovod.runner.output import Output
from horovod.runner.sites import Files, LocalSite, RemoteSite, Site
from horovod.runner.spec import Ending, JobSpec, NotStarted, tell_user
from horovod.runner.ssh import Ssh
from horovod.runner.stdin import can_peek, copied_input, no_input
from horovod.runner.store import Store
from horovod.runner.supervisor import SECONDS_TO_NOTICE, Supervisor
from horovod.runner.world import list_ranks

STORE_VARIABLE = "HOROVOD_RENDEZVOUS"


class Job:
    """What both ways of starting ranks need. Only the thread in `run_job` uses it."""

    def __init__(self, spec: JobSpec, store: Store, cleanup: contextlib.ExitStack) -> None:
        self.spec = spec
        self.store = store
        self.cleanup = cleanup
        self.supervisor = Supervisor(spec, store.world)
        self.output = Output(spec.size, spec.output_directory, spec.timestamps, spec.streams)
        self.deadline = time.monotonic() + spec.number("HOROVOD_START_TIMEOUT")
        self.services: dict[str, str] = {}  # Addresses on this host, by variable.
        self.sites: dict[Machine, Site] = {}

    def close_sites(self) -> None:
        for site in self.sites.values():
            site.close()

    def locate_machines(self) -> list[Machine]:
        return machines.locate(self.spec, self.supervisor, self.deadline)

    def connect(self, found: Sequence[Machine], slots: Callable[[Machine], int]) -> None:
        self.cleanup.callback(lambda: Ssh.close_all([one.ssh for one in found if one.ssh]))
        machines.connect(found, slots, self.services, self.spec, self.supervisor, self.deadline)

    def open_site(self, machine: Machine, files: Files) -> Site:
        site: Site
        if machine.ssh is not None and machine.facts is not None:
            patience = self.spec.silence_limit()
            site = RemoteSite(machine.ssh.connection, machine.facts, files, self.services, patience)
        else:
            site = LocalSite(files, self.services)
        self.sites[machine] = site
        return site

    def open_files(self, rank: int, is_local: bool) -> list[int]:
        """Rank 0 reads the launcher's input, so that a debugger or a prompt works there."""
        outputs = self.output.open_pipes(rank)
        if rank != 0:
            return [no_input(), *outputs]
        if is_local or can_peek(0):
            return [os.dup(0), *outputs]
        return [self.cleanup.enter_context(copied_input()), *outputs]

    def environment(self, machine: Machine) -> dict[str, str]:
        facts = self.sites[machine].facts
        ours = dict(os.environ)
        for name in (STORE_VARIABLE, *membership.VARIABLES):  # Of a job that has started this one.
            ours.pop(name, None)
        theirs = ours if machine.is_local else facts.environment | forwarded(ours)
        theirs = with_python(theirs, facts.python)
        theirs |= self.spec.settings | facts.services | {sockets.KEY_VARIABLE: self.store.key}
        theirs = with_nccl_interfaces(theirs, [*facts.links.running, *facts.links.addresses])
        return with_defaults(theirs, facts.cores, max(machine.slots, 1))

    def explain_loss(self, machine: Machine, ranks: list[int]) -> Ending:
        site = self.sites[machine]
        if machine.ssh is None or not isinstance(site, RemoteSite) or not site.tunnel.has_closed:
            return Ending(1, f"the process that keeps the ranks on {machine.name} was killed")
        if site.tunnel.fell_silent:
            why = f"nothing has come from it for {self.spec.silence_limit():g} s"
        else:
            why = machine.ssh.why_closed()
        whose = f", the host of {list_ranks(ranks)}" if ranks else ""
        return Ending(1, f"lost the connection to {machine.name}{whose}: {why}")


def run_ranks(job: Job) -> Ending:
    """Has each machine's keeper start its ranks, which meet through the store."""
    job.services[STORE_VARIABLE] = job.store.address
    found = job.locate_machines()
    job.connect(found, lambda machine: machine.slots)
    names = machines.host_names(job.spec.hosts)
    hosts = [host for host in job.spec.hosts for _ in range(host.slots)]
    places = rank_environments([names[host] for host in hosts])
    owners = {host: machine for machine in found for host in machine.hosts}
    ranks: dict[Machine, list[int]] = {machine: [] for machine in found}
    for rank, host in enumerate(hosts):
        ranks[owners[host]].append(rank)
    for machine in found:
        job.open_site(machine, [job.open_files(rank, machine.is_local) for rank in ranks[machine]])
    for machine, site in job.sites.items():
        job.supervisor.start_ranks(
            site,
            job.environment(machine),
            {rank: places[rank] for rank in ranks[machine]},
            machine.name,
            functools.partial(job.explain_loss, machine, ranks[machine]),
        )
    return await_ending(job.supervisor, job.store.world)


def run_job(
    spec: JobSpec,
    run: Callable[[Job], Ending] = run_ranks,
    prepare: Callable[[Job], None] | None = None,
) -> Ending:
    """Returns when no process of the job is left, and all its output has been written.

    `prepare` may add to the job's services.
    """
    descriptors.fill_standard_descriptors()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(descriptors.enough_for(spec.size))
        job = Job(spec, cleanup.enter_context(contextlib.closing(Store(spec.size))), cleanup)
        cleanup.enter_context(status.answering(spec, job.supervisor))
        pump = sockets.start_thread(lambda: job.output.pump(job.supervisor.on_output_error))
        with job.supervisor.handling_signals():
            try:
                if prepare is not None:
                    prepare(job)
                ending = run(job)
            except NotStarted as failure:
                ending = failure.ending
            finally:
                cleanup.callback(job.close_sites)
                sites.end_all(list(job.sites.values()))
                job.output.finish()
        # A job that was stopped does not wait for a slow reader of its output; and if a keeper was
        # killed, a stray process may hold a pipe open for ever.
        was_stopped = ending.status != 0 and ending.rank is None
        is_tidy = all(site.has_ended_well() for site in job.sites.values())
        pump.join(SECONDS_TO_NOTICE)
        if is_tidy and not was_stopped:
            if pump.is_alive() and ending.message and not os.path.sameopenfile(1, 2):
                tell_user(f"{ending.message}; the rest of the output waits to be read")
            pump.join()
        tell_user(ending.details)
        if busy := [machine.name for machine, site in job.sites.items() if not site.has_ended()]:
            tell_user(f"warning: some of the job's processes on {', '.join(busy)} have not ended")
    return ending
