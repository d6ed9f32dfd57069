"""`horovod.run`: a Python function as a job."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import IO, TYPE_CHECKING, Any, TypeVar

import cloudpickle

from horovod.runner.job import task
from horovod.runner.process.spawn import python_command
from horovod.runner.transport import sockets

if TYPE_CHECKING:
    from horovod.runner.base.job_result import JobResult
    from horovod.runner.job.lifecycle import Job

Result = TypeVar("Result")


class RankTraceback(Exception):
    """The cause of an exception that a rank raised; its text is the traceback there."""


class FunctionCall:
    """Sends a function call to the ranks, from a thread for each, and keeps their outcomes."""

    def __init__(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        self._pickled = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
        self._results: dict[int, bytes] = {}
        self._errors: dict[int, tuple[str, bytes]] = {}

    @staticmethod
    def command(executable: str | os.PathLike[str] | None) -> list[str]:
        python, *words = python_command("from horovod.runner.job.task import main; main()")
        return [os.fspath(executable or python), *words]

    def serve_in(self, job: "Job") -> None:
        def serve(connection: socket.socket) -> None:
            sockets.admit(connection, job.store.key)
            self._serve(connection.fileno())

        server = job.cleanup.enter_context(contextlib.closing(sockets.Server("run", serve)))
        job.services[task.SERVICE_VARIABLE] = server.address

    def _serve(self, connection: int) -> None:
        sockets.send_message(connection, task.Caller(sys.executable, list(map(str, sys.path))))
        sockets.send_bytes(connection, self._pickled)
        outcome: task.Outcome = sockets.read_message(connection, task.Outcome)
        pickled = sockets.read_bytes(connection)
        if outcome.traceback is None:
            self._results[outcome.rank] = pickled
        else:
            self._errors[outcome.first_rank] = outcome.traceback, pickled
        sockets.send_bytes(connection, b"")

    def results(self, result: "JobResult", size: int) -> list[Any]:
        if result.rank is None and result.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if result.rank is not None and result.rank in self._errors:
            text, pickled = self._errors[result.rank]
            try:
                error = pickle.loads(pickled)
            except Exception:  # Not every exception survives pickling; its text always does.
                error = RuntimeError(f"{result.message}: {text.splitlines()[-1]}")
            raise error from RankTraceback(f"rank {result.rank}\n{text}")
        if result.status != 0:
            raise RuntimeError(result.message)
        if missing := [rank for rank in range(size) if rank not in self._results]:
            raise RuntimeError(f"rank {missing[0]} exited before the function returned")
        return [pickle.loads(pickled) for _, pickled in sorted(self._results.items())]


def _settings(
    start_timeout: float | None,
    use_gloo: bool | None,
    use_mpi: bool | None,
    interfaces: str | Sequence[str] | None,
) -> dict[str, str]:
    if use_gloo and use_mpi:
        raise ValueError("use_gloo and use_mpi are both true; a job has one controller")
    settings = {}
    if start_timeout is not None:
        settings["HOROVOD_START_TIMEOUT"] = str(start_timeout)
    if use_gloo or use_mpi:
        settings["HOROVOD_CONTROLLER"] = "mpi" if use_mpi else "gloo"
    if interfaces:
        names = [interfaces] if isinstance(interfaces, str) else interfaces
        settings["HOROVOD_GLOO_IFACE"] = ",".join(names)
    return settings


def _replaced_streams() -> dict[int, IO[str]]:
    """The streams that a notebook or `redirect_stdout` has put in place of descriptors 1 and 2."""
    streams: dict[int, IO[str]] = {}
    for number, stream, original in (
        (1, sys.stdout, sys.__stdout__),
        (2, sys.stderr, sys.__stderr__),
    ):
        if stream is not original:
            streams[number] = stream
        elif original is not None and not original.closed:
            original.flush()  # What the caller has printed comes before the ranks' lines.
    return streams


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | os.PathLike[str] | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | os.PathLike[str] | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Calls `func(*args, **kwargs)` in each of `num_proc` new processes, and returns the results.

    `func` calls `hvd.init()` itself. If a rank raises, so does this, with that rank's traceback as
    the cause. The arguments are Horovod's, and mean what the flags of `horovodrun` do. An elastic
    job gives the results of its last ranks.
    """
    # Imported here, so that `python -m horovod.runner.launch` does not find itself already
    # imported.
    from horovod.runner.elastic.settings import choose_elasticity
    from horovod.runner.job.job_spec import JobSpec
    from horovod.runner.launch import launch
    from horovod.runner.placement.hosts import choose_hosts, parse_port

    if np is not None:
        warnings.warn("np is deprecated; pass num_proc", DeprecationWarning, stacklevel=2)
        num_proc = np
    count: object = num_proc
    if not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"num_proc is {count!r}; it must be an int, at least 1")
    if network_interface and network_interfaces:
        raise ValueError("network_interface and network_interfaces were both given; give only one")
    if not isinstance(hosts, str | None):
        raise TypeError(f"hosts is {hosts!r}; it must be one string, such as 'a:2,b:2'")

    where = hosts, None if hostfile is None else os.fspath(hostfile)
    script = None if host_discovery_script is None else os.fspath(host_discovery_script)
    least, most = min_num_proc or min_np, max_num_proc or max_np
    elastic = choose_elasticity(
        *where, script, slots, max(int(count), least or 1), least, most, reset_limit, cooldown_range
    )
    call = FunctionCall(func, args, kwargs)
    spec = JobSpec(
        call.command(executable),
        [] if elastic else choose_hosts(*where, int(count)),
        _settings(start_timeout, use_gloo, use_mpi, network_interfaces or network_interface),
        output_directory=output_filename,
        verbose=bool(verbose),
        ssh_port=None if ssh_port is None else parse_port(str(ssh_port)),
        ssh_identity_file=ssh_identity_file,
        mpi_args=mpi_args,
        elastic=elastic,
        streams=_replaced_streams(),
    )
    return call.results(launch(spec, call.serve_in), spec.size)
