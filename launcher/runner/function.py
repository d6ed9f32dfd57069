"""`horovod.run`: a Python function as a job."""

import pickle
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

Result = TypeVar("Result")


class RankTraceback(Exception):
    """The cause of an exception that a rank raised; its text is the traceback there."""


def _raise_failure(folder: Path, rank: int | None, message: str) -> None:
    report = folder / f"error.{rank}"
    if not report.exists():
        raise RuntimeError(message)
    text, pickled = pickle.loads(report.read_bytes())
    try:
        error = pickle.loads(pickled)
    except Exception:  # Not every exception survives pickling; its text always does.
        error = RuntimeError(f"{message}: {text.splitlines()[-1]}")
    raise error from RankTraceback(f"rank {rank}\n{text}")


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
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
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
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Calls `func(*args, **kwargs)` in each of `num_proc` new processes, and returns the results.

    `func` calls `hvd.init()` itself. If a rank raises, so does this, with that rank's traceback as
    the cause. The arguments are Horovod's; those for ssh and the network do nothing on one host.
    """
    # Here, so that `python -m horovod.runner.launch` does not find its module already imported.
    from horovod.runner.job import JobSpec
    from horovod.runner.launch import launch

    unsupported = {
        "min_num_proc": min_num_proc or min_np,
        "max_num_proc": max_num_proc or max_np,
        "slots": slots,
        "reset_limit": reset_limit,
        "cooldown_range": cooldown_range,
        "hostfile": hostfile,
        "host_discovery_script": host_discovery_script,
        "use_mpi": use_mpi,
        "mpi_args": mpi_args,
    }
    if given := [name for name, value in unsupported.items() if value]:
        raise ValueError(
            f"{', '.join(given)}: this release runs a fixed set of ranks on one host, without MPI"
        )
    if np is not None:
        warnings.warn("np is deprecated; pass num_proc", DeprecationWarning, stacklevel=2)
        num_proc = np
    count: object = num_proc
    if not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"num_proc is {count!r}; it must be an int, at least 1")

    with tempfile.TemporaryDirectory(prefix="horovod-") as name:
        folder = Path(name)
        call = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
        (folder / "call").write_bytes(pickle.dumps((sys.path, call)))
        spec = JobSpec(
            [executable or sys.executable, "-m", "horovod.runner.task", name],
            int(count),
            {} if start_timeout is None else {"HOROVOD_START_TIMEOUT": str(start_timeout)},
            output_filename,
            verbose=bool(verbose),
        )
        ending = launch(spec, hosts)
        if ending.rank is None and ending.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if ending.status != 0:
            _raise_failure(folder, ending.rank, ending.message)
        results = [folder / f"result.{rank}" for rank in range(spec.size)]
        if missing := [rank for rank, path in enumerate(results) if not path.exists()]:
            raise RuntimeError(f"rank {missing[0]} exited before the function returned")
        return [pickle.loads(path.read_bytes()) for path in results]
