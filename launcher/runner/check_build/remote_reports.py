"""Gets each host's report, from a process that is started by ssh, as a rank would be."""

import contextlib
import os
import queue
import threading
import time

from horovod.runner.check_build import children
from horovod.runner.check_build.facts import Report
from horovod.runner.check_build.gather import gather
from horovod.runner.job import machines
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.placement import network
from horovod.runner.placement.environment import forwarded, with_python
from horovod.runner.placement.hosts import Host
from horovod.runner.process import descriptors
from horovod.runner.process.reaper import Event, Exited, StartFailed, StartRanks, memory_file
from horovod.runner.process.spawn import python_command
from horovod.runner.remote.agent import HostInfo
from horovod.runner.remote.handles import RemoteReaper
from horovod.runner.remote.ssh import HostError, Ssh
from horovod.runner.transport.stdin import no_input

# More than the longest chain of a host's own limits: a library, an import, and a sum.
_SECONDS_TO_REPORT = 2 * (children.SECONDS_TO_LOAD + children.SECONDS_TO_TRY)


class _HostCheck:
    """Checks one host, in a thread of its own. Another may wait for it, and close its `ssh`."""

    def __init__(self, host: Host, spec: JobSpec) -> None:
        self._host, self._spec = host, spec
        self.ssh: Ssh | None = None
        self._has_arrived = threading.Event()
        self._result = children.in_background(self._fetch)

    def report(self, deadline: float) -> Report:
        """Raises HostError."""
        if not self._has_arrived.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
            what = "it did not answer over ssh" if self.ssh else "the name server did not answer"
            complaint = self.ssh.complaint() if self.ssh else ""
            raise HostError(machines.too_slow(self._spec, what) + (complaint and f" ({complaint})"))
        return self._result()

    def _fetch(self) -> Report:
        host, spec, info = self._host, self._spec, None
        try:
            if machines.is_another_login(host) or not network.is_this_host(host.name):
                self.ssh = Ssh(host, spec.ssh_port, spec.ssh_identity_file)
                info = self.ssh.connect(1, {}, spec.silence_timeout())
        except (OSError, ValueError) as error:
            raise HostError(str(error)) from None
        finally:
            self._has_arrived.set()
        return self._ask(self.ssh, info) if self.ssh and info else gather(spec.verbose)

    def _ask(self, ssh: Ssh, info: HostInfo) -> Report:
        source = (
            f"from horovod.runner.check_build.gather import answer; answer({self._spec.verbose})"
        )
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        with contextlib.ExitStack() as cleanup:
            outputs = memory_file(), memory_file()
            for output in outputs:
                cleanup.callback(os.close, output)
            files = [no_input(), *map(os.dup, outputs)]
            reaper = RemoteReaper(ssh.connection, info, [files], {}, self._spec.silence_timeout())
            reaper.watch(events.put)
            command = [info.python, *python_command(source)[1:]]
            environment = with_python(info.environment | forwarded(dict(os.environ)), info.python)
            reaper.send(StartRanks(command, environment, [(0, {})]))
            try:
                event = events.get(timeout=_SECONDS_TO_REPORT)
                while not isinstance(event, Exited | StartFailed | None):
                    event = events.get(timeout=_SECONDS_TO_REPORT)
            except queue.Empty:
                raise HostError(f"it gave no report within {_SECONDS_TO_REPORT:g} s") from None
            if event is None:
                silence = f"nothing came from it for {self._spec.silence_timeout():g} s"
                raise HostError(silence if reaper.tunnel.fell_silent else ssh.why_closed())
            reaper.release()
            reaper.wait_for_output()
            ended = children.Ended(event.status, *map(children.written_to, outputs))
        try:
            report: Report = ended.answer()
        except children.ChildError as error:
            raise HostError(f"the check there {error}") from None
        return report


def collect_reports(spec: JobSpec) -> tuple[dict[str, Report], dict[str, str]]:
    """The reports by host, and why each other host has none. All hosts work at once."""
    deadline = time.monotonic() + spec.number("HOROVOD_START_TIMEOUT")
    spec.number("HOROVOD_GLOO_TIMEOUT_SECONDS")  # A bad value is refused before any connection.
    reports, unchecked = {}, {}
    with descriptors.enough_for(len(spec.hosts)):
        checks = {
            name: _HostCheck(host, spec) for host, name in machines.host_names(spec.hosts).items()
        }
        try:
            for name, check in checks.items():
                try:
                    reports[name] = check.report(deadline)
                except HostError as error:
                    unchecked[name] = str(error)
        finally:
            Ssh.close_all([check.ssh for check in checks.values() if check.ssh])
    return reports, unchecked
