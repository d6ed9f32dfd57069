"""Starts a job's ranks through mpirun, and supervises them like any other ranks.

The hosts are reached as they are without MPI. mpirun runs under this host's reaper, with a stand-in
for ssh that has each other host's reaper start MPI's daemon. For each rank, mpirun starts an agent,
which connects to the launcher and starts the real rank. So the ranks descend from MPI's processes,
but their output, signals and exit statuses do not pass through MPI.
"""

import contextlib
import functools
import os
import pwd
import queue
import shlex
import socket
from dataclasses import dataclass, replace

from horovod.runner.base.job_result import JobResult, NotStarted
from horovod.runner.job import machines, torchrun_variables
from horovod.runner.job.await_exit import await_exit
from horovod.runner.job.lifecycle import Job
from horovod.runner.job.machines import Machine
from horovod.runner.job.supervisor import SECONDS_TO_NOTICE
from horovod.runner.mpi import children, hosts
from horovod.runner.mpi.dialects import (
    Devices,
    Dialect,
    MpiPlacement,
    choose_devices,
    with_users_paths,
    without_other_hosts,
    without_outer_job,
)
from horovod.runner.process import unnamed_files
from horovod.runner.process.exit_status import describe_status, exit_status
from horovod.runner.process.reaper import Event, Exited, StartFailed, StartRanks, ignored_signals
from horovod.runner.process.spawn import python_command
from horovod.runner.remote import handles
from horovod.runner.remote.agent import HostInfo, greet
from horovod.runner.remote.handles import RemoteReaper
from horovod.runner.transport import sockets
from horovod.runner.transport.stdin import no_input

# Holds the store's address. Under MPI the ranks use the store only to report failures.
BLAME_VARIABLE = "HOROVOD_BLAME_ADDRESS"
# Once its last rank has gone, mpirun removes its files and stops its daemons.
_SECONDS_FOR_MPIRUN = 10.0
# How long to wait for mpirun's status once it has killed a rank. Hydra may never exit.
_SECONDS_FOR_CAUSE = 4.0
_SECONDS_TO_RELEASE = 2 * SECONDS_TO_NOTICE


@dataclass
class _Arrival:
    """An agent that mpirun has started, and that waits for the order to start its rank."""

    machine: Machine
    connection: socket.socket
    info: HostInfo


def _child_command(function: str) -> list[str]:
    return python_command(f"from horovod.runner.mpi.children import {function}; {function}()")


def _daemons_shell() -> str:
    """Open MPI writes its daemon's command in the language of the user's login shell."""
    with contextlib.suppress(KeyError):
        if (shell := pwd.getpwuid(os.geteuid()).pw_shell).endswith("csh"):
            return shell
    return "/bin/sh"


class _Mpirun:
    """`_serve` runs in other threads, and posts its work to the thread that runs the job."""

    def __init__(self, job: Job, dialect: Dialect) -> None:
        self._job = job
        self._supervisor = job.supervisor
        self._dialect = dialect
        self._machines = job.locate_machines()
        if not any(machine.is_local for machine in self._machines):
            self._machines.append(Machine(socket.gethostname(), [], is_local=True))
        self._here = next(machine for machine in self._machines if machine.is_local)
        self._arrivals: dict[int, _Arrival] = {}
        self._ranks: dict[int, RemoteReaper] = {}
        # By machine, the queue on which the stand-in for ssh awaits its daemon's status.
        self._shells: dict[Machine, queue.SimpleQueue[int]] = {}
        self._status: int | None = None  # mpirun's exit status.
        self._fault: JobResult | None = None
        self._is_over = False

    def _choose_devices(self) -> dict[str, Devices | None]:
        asked = self._job.spec.text("HOROVOD_GLOO_IFACE").replace(",", " ").split()
        links = {
            one.name: reaper.info.links for one, reaper in self._job.reapers.items() if one.hosts
        }
        return choose_devices(asked, links)

    def _make_file(self, text: str) -> str:
        return self._job.cleanup.enter_context(unnamed_files.readable(text))

    def _make_stand_in(self) -> str:
        script = f'#!/bin/sh\nexec {shlex.join(_child_command("remote_shell"))} "$@"\n'
        return self._job.cleanup.enter_context(unnamed_files.executable(script))

    def _start_tool(self, machine: Machine, command: list[str], defaults: dict[str, str]) -> None:
        users = without_other_hosts(without_outer_job(self._job.environment(machine)))
        environment = defaults | users
        environment[children.MACHINE_VARIABLE] = str(self._machines.index(machine))
        environment[children.PYTHON_VARIABLE] = self._job.reapers[machine].info.python
        order = StartRanks(command, environment, [(0, {})], ignored_signals())
        self._job.reapers[machine].send(order)

    def _start_mpirun(self) -> None:
        slots = {hosts.name_of(one): one.slots for one in self._machines if one.hosts}
        addresses = self._job.reapers[self._here].info.links.addresses.values()
        placement = MpiPlacement(
            slots,
            self._here.name,
            hosts.own_address(self._machines, addresses),
            self._make_stand_in(),
            self._make_file,
        )
        # mpirun has one command for all hosts, and each has its own Python.
        python = ["/bin/sh", "-c", f'exec "${children.PYTHON_VARIABLE}" "$@"', "sh"]
        command = [*self._dialect.command(placement), *python, *_child_command("rank")[1:]]
        self._supervisor.say(f"running {shlex.join(command)}")
        self._start_tool(self._here, command, self._dialect.mpirun_variables(placement))

    def _start_daemon(self, words: list[str], status: "queue.SimpleQueue[int]") -> None:
        """`words` are ssh's options, a host and a command."""
        remote = {hosts.name_of(one): one for one in self._machines if not one.is_local}
        position = next((n for n, word in enumerate(words) if word in remote), None)
        if position is None or (machine := remote[words[position]]) in self._shells:
            self._fail(f"mpirun asks for a host that is not in the job: {shlex.join(words[:3])}")
            status.put(1)
            return
        self._shells[machine] = status
        self._start_tool(machine, [_daemons_shell(), "-c", " ".join(words[position + 1 :])], {})

    def _serve(self, connection: socket.socket) -> None:
        sockets.admit(connection, self._job.store.key)
        message: children.Request = sockets.read_message(connection.fileno(), children.Request)
        if isinstance(message, children.ShellRequest):
            status: queue.SimpleQueue[int] = queue.SimpleQueue()
            self._supervisor.post(functools.partial(self._start_daemon, message.words, status))
            sockets.send_json(connection.fileno(), status.get())
            return
        machine = self._machines[message.machine]
        reserves_port = message.rank == 0 and self._job.spec.has_torchrun_variables
        info = greet(connection, 1, {}, reserves_port=reserves_port)
        arrival = _Arrival(machine, connection.dup(), info)
        self._supervisor.post(functools.partial(self._on_arrival, message.rank, arrival))

    def _on_arrival(self, rank: int, arrival: _Arrival) -> None:
        is_new = rank in range(self._job.spec.size) and rank not in self._arrivals
        if is_new and arrival.machine.hosts and not self._is_over:
            self._arrivals[rank] = arrival
            return
        arrival.connection.close()
        self._fail(
            f"mpirun has started a rank {rank} on {arrival.machine.name} that is not in the job; "
            "--mpi-args must not change the hosts or the number of ranks"
        )

    def _fail(self, message: str, status: int = 1) -> None:
        self._fault = self._fault or JobResult(status or 1, message)

    def _on_tool_event(self, machine: Machine, event: Event | None) -> None:
        if event is None:
            self._fault = self._fault or self._job.explain_loss(machine, self._ranks_on(machine))
        elif not isinstance(event, Exited | StartFailed):
            return
        status = 255 if event is None else event.status
        how = describe_status(status)
        if isinstance(event, StartFailed):
            how = f"could not be run: {event.error}"
        if machine.is_local:
            self._status = status
            if not self._ranks:
                self._fail(f"mpirun did not start the ranks: it {how}", exit_status(status))
            return
        if machine in self._shells:
            self._shells[machine].put(exit_status(status))
        if status != 0 and not self._ranks:
            self._fail(
                f"cannot start on {machine.name}: MPI's daemon {how}; every host needs the MPI of "
                f"{self._dialect.program} at the same path, and must reach this one"
            )

    def _ranks_on(self, machine: Machine) -> list[int]:
        return sorted(rank for rank, one in self._arrivals.items() if one.machine is machine)

    def _await_arrivals(self) -> None:
        size = self._job.spec.size
        in_time = self._supervisor.wait_while_starting(
            self._job.deadline, lambda: self._fault or len(self._arrivals) == size
        )
        if self._fault is not None:
            raise NotStarted(self._fault)
        if not in_time:
            late = [one.name for one in self._machines if len(self._ranks_on(one)) < one.slots]
            why = machines.too_slow(self._job.spec, "mpirun did not start the ranks")
            raise NotStarted(JobResult(1, f"cannot start on {', '.join(late)}: {why}"))

    def _places(self) -> list[dict[str, str]]:
        job, first = self._job, self._arrivals[0]
        ranks = {machine: self._ranks_on(machine) for machine in self._machines}
        infos = {first.machine: replace(job.reapers[first.machine].info, port=first.info.port)}
        infos |= {one: job.reapers[one].info for one in ranks if ranks[one] and one not in infos}
        places = hosts.places(job.spec.hosts, ranks)
        return torchrun_variables.add_to(places, job.spec, infos, job.cleanup)

    def _start_rank(self, rank: int, place: dict[str, str], devices: Devices | None) -> None:
        arrival = self._arrivals[rank]
        files = [self._job.open_files(rank, is_local=False)]
        reaper = self._ranks[rank] = RemoteReaper(arrival.connection, arrival.info, files, {})
        host = self._job.reapers[arrival.machine].info
        given = with_users_paths(arrival.info.environment, self._job.environment(arrival.machine))
        crowded = len(self._ranks_on(arrival.machine)) > host.cores
        environment = self._dialect.rank_variables(given, devices, crowded) | given
        # mpirun may have passed on the service addresses of its own host, so these override them.
        environment |= host.services | {"HOROVOD_CONTROLLER": "mpi"}
        self._supervisor.start_ranks(
            reaper,
            environment,
            {rank: place},
            arrival.machine.name,
            functools.partial(self._explain_loss, rank),
            on_success=functools.partial(self._release_later, reaper),
        )

    def _release_later(self, reaper: RemoteReaper) -> None:
        """Lets the agent of a rank that has succeeded exit, after a delay.

        If MPI still needed that rank, mpirun kills the others when the agent exits. The delay lets
        them raise an error of their own first.
        """
        self._job.cleanup.callback(self._supervisor.post_later(_SECONDS_TO_RELEASE, reaper.release))

    def _explain_loss(self, rank: int) -> JobResult:
        self._supervisor.wait(_SECONDS_FOR_CAUSE, lambda: self._fault or self._status is not None)
        if self._fault is not None:
            return self._fault
        usual = (
            "as it does when a rank aborts, loses a connection, or exits without MPI_Init or "
            "MPI_Finalize"
        )
        if self._status is None:
            place = f"rank {rank} on {self._arrivals[rank].machine.name}"
            return JobResult(1, f"{place} was killed, probably by MPI, {usual}")
        message = f"mpirun ended the job, {usual}: it {describe_status(self._status)}"
        return JobResult(exit_status(self._status) or 1, message)

    def _explain_abort(self, result: JobResult) -> JobResult:
        """An abort inside MPI looks like a script's own exit, except that it skips shutdown()."""
        ranks, rank = self._supervisor.ranks, result.rank
        # An abort is an exit, and the two statuses differ only for a rank that a signal killed.
        if rank is None or not result.is_unexplained or ranks.statuses[rank] != result.status:
            return result
        how = f"it {describe_status(result.status)}"
        snapshot = self._supervisor.read_recorders().get(rank)
        if snapshot is None:
            return result
        # Any call that drives MPI may abort, so the rank need not be in a transfer.
        is_abrupt = snapshot.state != "left" and result.status == self._dialect.abort_status
        if snapshot.transfer or is_abrupt:
            result.message = (
                f"{ranks.name(rank)} was probably aborted by MPI, as happens when a connection to "
                f"another rank is reset: {how}"
            ) + (snapshot.transfer and f" during {snapshot.transfer}")
        return result

    def _await_output(self, seconds: float | None) -> None:
        """Waits for the ranks' output, which is lost when one agent fails and mpirun kills all."""
        arrived: list[bool] = []

        def wait() -> None:
            for reaper in self._ranks.values():
                reaper.wait_for_output()
            self._supervisor.post(lambda: arrived.append(True))

        sockets.start_thread(wait)
        self._supervisor.wait(seconds, lambda: arrived or self._supervisor.stop)
        self._supervisor.wait(SECONDS_TO_NOTICE, lambda: arrived)

    def _wind_up(self, result: JobResult) -> JobResult:
        handles.end_all(list(self._ranks.values()))
        is_ranks_doing = result.status == 0 or result.rank is not None
        self._await_output(None if is_ranks_doing else 0)
        if result.status == 0 and self._supervisor.stop is not None:
            result = self._supervisor.stop
        if result.rank is not None or (result.status != 0 and self._status is None):
            self._job.output.mute_tools()  # mpirun would only guess at a cause that we report.
        for reaper in self._ranks.values():
            reaper.close()
        self._supervisor.wait(_SECONDS_FOR_MPIRUN, lambda: self._status is not None)
        if result.status == 0 and self._status:
            message = f"the ranks succeeded, but mpirun {describe_status(self._status)}"
            return JobResult(exit_status(self._status), message)
        return result

    def _close(self) -> None:
        self._is_over = True
        for status in self._shells.values():
            status.put(0)
        for rank, arrival in self._arrivals.items():
            (self._ranks.get(rank) or arrival.connection).close()

    def run(self) -> JobResult:
        job = self._job
        hosts.check_names(self._machines)
        server = job.cleanup.enter_context(contextlib.closing(sockets.Server("mpi", self._serve)))
        job.services[children.SERVICE_VARIABLE] = server.address
        job.services[BLAME_VARIABLE] = job.store.address
        job.connect(list(self._machines), lambda _: 1)
        hosts.merge_aliases(self._machines, self._here)
        job.cleanup.callback(self._close)
        for machine in self._machines:
            pipes = job.output.open_tool_pipes("mpirun" if machine.is_local else machine.name)
            handle = functools.partial(self._on_tool_event, machine)
            job.open_reaper(machine, [[no_input(), *pipes]]).watch(self._supervisor.posting(handle))
        devices = self._choose_devices()
        self._start_mpirun()
        self._await_arrivals()
        for rank, place in enumerate(self._places()):
            self._start_rank(rank, place, devices[self._arrivals[rank].machine.name])
        result = await_exit(job.spec, self._supervisor, job.store.rendezvous)
        return self._wind_up(self._explain_abort(result))


def run_through_mpirun(dialect: Dialect, job: Job) -> JobResult:
    return _Mpirun(job, dialect).run()
