"""The `horovodrun` command."""

import contextlib
import os
import socket
import sys
from collections.abc import Sequence

from horovod.common import _core
from horovod.runner.arguments import parse, settings_of
from horovod.runner.check_build import build_report
from horovod.runner.hosts import choose_hosts
from horovod.runner.job import Ending, JobSpec, run_job


def launch(spec: JobSpec, hosts: str | None, hostfile: str | None = None) -> Ending:
    """Checks what can be checked once, here, rather than by every rank; then runs the job."""
    for host in choose_hosts(hosts, hostfile, spec.size):
        if host.name.lower() not in ("localhost", "127.0.0.1", socket.gethostname().lower()):
            raise ValueError(f"hosts names '{host.name}', and this release runs on one host only")
    if spec.settings.get("HOROVOD_CONTROLLER") == "mpi":
        raise ValueError("HOROVOD_CONTROLLER is 'mpi', and this release cannot start mpirun")
    for setting in _core.settings():
        _core.parse_setting(setting.variable, spec.settings.get(setting.variable))
    if spec.verbose and not os.environ.get("HOROVOD_LOG_LEVEL"):
        spec.settings.setdefault("HOROVOD_LOG_LEVEL", "info")
    return run_job(spec)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if arguments.check_build:
        print(build_report())
        return 0
    command = arguments.command
    # A whole command line in quotes goes to the shell.
    if len(command) == 1 and " " in command[0] and not os.path.exists(command[0]):
        command = ["/bin/sh", "-c", command[0]]
    spec = JobSpec(
        command,
        arguments.num_proc,
        settings_of(arguments),
        arguments.output_filename,
        arguments.timestamps,
        arguments.verbose,
    )
    try:
        ending = launch(spec, arguments.hosts, arguments.hostfile)
    except ValueError as error:
        ending = Ending(2, str(error))
    except OSError as error:
        ending = Ending(1, f"cannot start the job: {error}")
    if ending.message:
        with contextlib.suppress(OSError):
            print(f"horovodrun: {ending.message}", file=sys.stderr)
    return ending.status


def run_commandline() -> None:
    sys.exit(main())


if __name__ == "__main__":
    run_commandline()
