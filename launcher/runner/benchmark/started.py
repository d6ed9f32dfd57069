"""A benchmark in a job of its own, whose rank 0 sends what it finds to the launcher."""

import contextlib
import dataclasses
import json
import signal
import socket
import sys
from collections.abc import Callable, Sequence

from horovod.common import basics
from horovod.common.exceptions import HorovodInternalError
from horovod.runner.base.job_result import JobResult
from horovod.runner.base.parse_util import quote
from horovod.runner.benchmark.records import Cluster, Plan, Row
from horovod.runner.benchmark.sweep import sweep
from horovod.runner.cli import arguments
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.job.lifecycle import Job
from horovod.runner.launch import launch, spec_of
from horovod.runner.process.spawn import python_command
from horovod.runner.transport import sockets

_SERVICE_VARIABLE = "HOROVOD_BENCHMARK_ADDRESS"


def specify(plan: Plan, flags: Sequence[str]) -> JobSpec:
    """The job that horovodrun would start with `flags`."""
    command = python_command(f"from {__name__} import be_a_rank; be_a_rank()")
    command.append(json.dumps(dataclasses.asdict(plan)))
    given = arguments.parse([*flags, "--", *command])
    if given.command != command:
        raise ValueError(f"{quote(given.command[0])} is not a flag, nor the value of one")
    if given.check_build or given.summarize_timeline is not None:
        raise ValueError("--check-build and --summarize-timeline start no job; use horovodrun")
    if given.min_num_proc is not None or given.host_discovery_script is not None:
        raise ValueError("a benchmark has a fixed number of ranks; leave out the elastic flags")
    return spec_of(given)


def run(spec: JobSpec, take: Callable[[Cluster | Row], None]) -> JobResult:
    """`take` is called on another thread, while rank 0 waits."""

    def prepare(job: Job) -> None:
        def serve(connection: socket.socket) -> None:
            sockets.admit(connection, job.store.key)
            take(Cluster(**sockets.read_json(connection.fileno())))
            while True:  # Until rank 0 hangs up.
                sockets.send_bytes(connection.fileno(), b"")
                take(Row(**sockets.read_json(connection.fileno())))

        server = sockets.Server("benchmark", serve)
        job.cleanup.callback(server.close)
        job.services[_SERVICE_VARIABLE] = server.address

    # The progress bar has replaced these streams, so that it stays below the ranks' output.
    spec.streams = {1: sys.stdout, 2: sys.stderr}
    return launch(spec, prepare)


def be_a_rank() -> None:
    with contextlib.ExitStack() as cleanup:
        launcher = None
        try:
            for found in sweep(Plan(**json.loads(sys.argv[1]))):
                if basics.rank() == 0:
                    launcher = launcher or cleanup.enter_context(sockets.dial(_SERVICE_VARIABLE))
                    sockets.send_json(launcher.fileno(), dataclasses.asdict(found))
                    sockets.read_bytes(launcher.fileno())
        except (ValueError, HorovodInternalError) as error:
            sys.exit(str(error))
        except KeyboardInterrupt:  # The launcher says so, once for all ranks.
            sys.exit(128 + signal.SIGINT)
