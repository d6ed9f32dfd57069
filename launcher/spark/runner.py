"""`horovod.spark.run`. Each task starts horovodrun's agent as ssh would; the rest is the same."""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyspark

from horovod.runner.base.job_result import JobResult, NotStarted
from horovod.runner.function import FunctionCall
from horovod.runner.job.await_exit import await_exit
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.job.lifecycle import Job, run_job
from horovod.runner.job.machines import Machine
from horovod.runner.placement.environment import rank_environments, with_defaults
from horovod.runner.placement.hosts import Host
from horovod.runner.process.spawn import python_command
from horovod.runner.remote import handles
from horovod.runner.remote.agent import HostInfo, greet
from horovod.runner.rendezvous.store import STORE_VARIABLE
from horovod.runner.transport import sockets
from horovod.runner.transport.auth_tcp import AuthListener, Ticket
from horovod.runner.transport.stdin import no_input

# For the tasks to end once their agents have, so that the next job finds their slots free.
_SECONDS_FOR_TASKS = 10.0


def _container() -> str:
    """Identifies this container. Each may have its own GPUs, so local ranks count within one."""
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "net")]
    return " ".join([socket.gethostname(), os.environ.get("CONTAINER_ID", ""), *namespaces])


@dataclass
class _Arrival:
    host: str
    container: str
    connection: socket.socket
    info: HostInfo


def _task(ticket: Ticket, number: int, _: Iterable[object]) -> list[None]:
    # The agent gets a process of its own, since Spark keeps this one for later tasks.
    with ticket.connect(number) as connection:
        descriptor = connection.fileno()
        sockets.send_json(descriptor, [socket.gethostname(), _container()])
        command = python_command(
            f"import horovod.runner.remote.agent as a; a.serve({descriptor}, {descriptor})"
        )
        # The path includes the files that Spark has shipped.
        path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        agent = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=os.environ | path, pass_fds=[descriptor]
        )
    agent.wait()
    return []


class _Stage:
    """The stage and `_serve` run in other threads, and post their work to the job's thread."""

    def __init__(self, context: Any, job: Job) -> None:
        self._context, self._job = context, job
        self._arrivals: dict[int, _Arrival] = {}
        self._group = f"horovod-{secrets.token_hex(8)}"
        self._error: Exception | None = None

    def _serve(self, number: int, connection: socket.socket) -> None:
        host, container = sockets.read_json(connection.fileno())
        info = greet(connection, 1, self._job.services, self._job.spec.silence_timeout())
        arrival = _Arrival(host, container, connection.dup(), info)
        self._job.supervisor.post(functools.partial(self._on_arrival, number, arrival))

    def _on_arrival(self, number: int, arrival: _Arrival) -> None:
        self._job.cleanup.callback(arrival.connection.close)
        self._arrivals.setdefault(number, arrival)

    def _run_tasks(self, ticket: Ticket) -> None:
        size = self._job.spec.size
        try:
            self._context.setJobGroup(self._group, "horovod.spark.run", interruptOnCancel=True)
            tasks = self._context.parallelize(range(size), size).barrier()
            tasks.mapPartitionsWithIndex(functools.partial(_task, ticket)).collect()
        except Exception as error:
            self._job.supervisor.post(functools.partial(setattr, self, "_error", error))

    def _await_tasks(self) -> None:
        job, size = self._job, self._job.spec.size
        job.supervisor.wait_while_starting(
            job.deadline, lambda: self._error or len(self._arrivals) == size
        )
        if self._error is not None:
            raise NotStarted(JobResult(1, f"Spark could not start the tasks: {self._error}"))
        if len(self._arrivals) < size:
            seconds = job.spec.number("HOROVOD_START_TIMEOUT")
            message = (
                f"Spark has started {len(self._arrivals)} of {size} tasks within {seconds:g} s, "
                "which is start_timeout; it needs a free slot for each at the same time"
            )
            raise NotStarted(JobResult(1, message))

    def _start_ranks(self) -> None:
        job = self._job
        arrivals = [arrival for _, arrival in sorted(self._arrivals.items())]
        names = [one.host for one in arrivals]
        containers = [one.container for one in arrivals]
        arrivals.sort(key=lambda one: (names.index(one.host), containers.index(one.container)))
        places = rank_environments([one.container for one in arrivals])
        for rank, arrival in enumerate(arrivals):
            host, connection, info = arrival.host, arrival.connection, arrival.info
            places[rank]["HOROVOD_HOSTNAME"] = host
            files = [[no_input(), *job.output.open_pipes(rank)]]
            reaper = handles.RemoteReaper(
                connection, info, files, job.services, job.spec.silence_timeout()
            )
            job.reapers[Machine(host, [], is_local=False)] = reaper
            ours = job.spec.settings | info.services | {sockets.KEY_VARIABLE: job.store.key}
            environment = with_defaults(info.environment | ours, info.cores, names.count(host))
            lost = functools.partial(
                JobResult, 1, f"the Spark task of rank {rank} on {host} was lost"
            )
            job.supervisor.start_ranks(reaper, environment, {rank: places[rank]}, host, lost)

    def run(self) -> JobResult:
        job = self._job
        job.services[STORE_VARIABLE] = job.store.address
        listener = AuthListener(
            self._context.getConf().get("spark.driver.host"), job.store.key, self._serve
        )
        thread = pyspark.InheritableThread(self._run_tasks, args=[listener.ticket], daemon=True)
        job.cleanup.callback(self._context.cancelJobGroup, self._group)
        job.cleanup.callback(lambda: thread.join(_SECONDS_FOR_TASKS if job.reapers else 0))
        with contextlib.closing(listener):
            thread.start()
            self._await_tasks()
        self._start_ranks()
        return await_exit(job.supervisor, job.store.rendezvous)


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Collection[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Any]:
    """Like `horovod.run`, in `num_proc` Spark tasks; by default, `spark.default.parallelism`.

    A rank has its task's variables, the driver's `HOROVOD_*` ones, and `env`. Its output goes to
    `stdout` and `stderr`, or to the driver's.
    """
    context = pyspark.SparkContext._active_spark_context
    if context is None:
        raise RuntimeError("there is no SparkContext; start a SparkSession first")
    if use_mpi or extra_mpi_args:
        raise ValueError("Spark starts the ranks, so they cannot use MPI; leave use_mpi out")
    size = context.defaultParallelism if num_proc is None else num_proc
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"num_proc is {size!r}; it must be an int, at least 1")
    settings = {name: value for name, value in os.environ.items() if name.startswith("HOROVOD_")}
    if seconds := start_timeout or settings.pop("HOROVOD_SPARK_START_TIMEOUT", None):
        settings["HOROVOD_START_TIMEOUT"] = str(seconds)
    if nics:
        settings["HOROVOD_GLOO_IFACE"] = ",".join(nics)
    call = FunctionCall(fn, args, kwargs)
    spec = JobSpec(
        call.command(executable),
        [Host("spark", size)],
        settings | {name: str(value) for name, value in (env or {}).items()},
        timestamps=prefix_output_with_timestamp,
        verbose=verbose > 1,
        streams={1: stdout or sys.stdout, 2: stderr or sys.stderr},
    )
    return call.results(run_job(spec, lambda job: _Stage(context, job).run(), call.serve_in), size)
