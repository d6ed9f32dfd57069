"""Runs a command as the ranks of one job, and sees it to its end."""

import contextlib
import functools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from horovod.runner.environment import rank_environment, shared_environment
from horovod.runner.output import Output
from horovod.runner.store import Store

# A rank that raises may still be tearing Python down when the ranks that waited for it have exited.
_SECONDS_FOR_CULPRIT = 5.0
# Time for the survivors to raise and print an error of their own.
_SECONDS_TO_NOTICE = 1.0
# From SIGTERM to SIGKILL, after a failure.
_SECONDS_TO_TERMINATE = 3.0
# The same when the user or a scheduler stops the job: time to save a checkpoint.
_SECONDS_TO_SAVE = 30.0

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class JobSpec:
    command: list[str]
    size: int
    settings: dict[str, str] = field(default_factory=dict)
    output_directory: str | None = None
    timestamps: bool = False
    verbose: bool = False


@dataclass
class Ending:
    status: int = 0  # For the launcher to exit with.
    message: str = ""
    rank: int | None = None  # The first to fail.


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


class _Job:
    """Other threads and signal handlers only queue calls, which the thread in `run` makes."""

    def __init__(self, spec: JobSpec, store: Store, keeper: socket.socket) -> None:
        self._spec = spec
        self._store = store
        self._keeper = keeper
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[int, int] = {}  # Process ids by rank.
        self._statuses: dict[int, int] = {}  # In order of exit; negative for a signal.
        self._stop: Ending | None = None  # Why the launcher itself ends the job.
        self._impatient = False

    def order(self, **order: object) -> None:
        with contextlib.suppress(OSError):
            self._keeper.sendall(json.dumps(order).encode() + b"\n", socket.MSG_NOSIGNAL)

    def listen_to_keeper(self) -> None:
        with contextlib.suppress(OSError), self._keeper.makefile("rb") as lines:
            for line in lines:
                self._calls.put(functools.partial(self._on_event, json.loads(line)))
        self._calls.put(self._on_keeper_gone)

    def _on_event(self, event: dict[str, Any]) -> None:
        rank = event["rank"]
        if "pid" in event:
            self._running[rank] = event["pid"]
            if self._spec.verbose:
                print(f"horovodrun: rank {rank} is process {event['pid']}", file=sys.stderr)
            return
        self._running.pop(rank, None)
        self._statuses[rank] = event["status"]
        self._store.rank_exited(rank)
        if "error" in event:
            message = f"cannot run '{self._spec.command[0]}': {event['error']}"
            if self._spec.command[0].endswith(".py"):
                message += "; put `python` before a script's name"
            self._request_stop(Ending(event["status"], message), signal.SIGKILL)

    def _on_keeper_gone(self) -> None:
        for pid in self._running.values():
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        self._stop = self._stop or Ending(1, "the process that keeps the ranks was killed")
        self._impatient = True

    def _request_stop(self, ending: Ending, number: int) -> None:
        if self._stop is None:
            self._stop = ending
            self.order(signal=number)

    def on_output_error(self, error: OSError) -> None:
        # As for any program, a reader that has seen enough (`| head`) ends it without a word.
        closed = isinstance(error, BrokenPipeError)
        ending = Ending(128 + signal.SIGPIPE) if closed else Ending(1, f"cannot write: {error}")
        self._calls.put(lambda: self._request_stop(ending, signal.SIGTERM))

    def _on_signal(self, number: int) -> None:
        if number in _PASSED_SIGNALS:
            self.order(signal=number)
        elif number == signal.SIGTSTP:
            # The ranks have sessions of their own, which the terminal does not stop.
            self.order(signal=signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.order(signal=signal.SIGCONT)
        elif self._stop is not None and number == signal.SIGINT:
            self._impatient = True
        else:
            self._request_stop(Ending(128 + number, f"stopped by {_signal_name(number)}"), number)

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        def handler(number: int, _: object) -> None:
            self._calls.put(lambda: self._on_signal(number))

        numbers = (*_STOP_SIGNALS, *_PASSED_SIGNALS, signal.SIGTSTP)
        is_main = threading.current_thread() is threading.main_thread()
        before = {n: signal.getsignal(n) for n in numbers} if is_main else {}
        if before.get(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            del before[signal.SIGHUP]
        for number in before:
            signal.signal(number, handler)
        try:
            yield
        finally:
            for number, earlier in before.items():
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _wait(self, seconds: float | None = None, until: Callable[[], object] = bool) -> None:
        """Makes the queued calls until `until()`, the time is up, or every rank has exited."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not (until() or self._impatient or len(self._statuses) == self._spec.size):
            try:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                self._calls.get(timeout=left)()
            except queue.Empty:
                return

    def _first_cause(self) -> Ending:
        """The first rank to fail, unless it failed because of another that has failed too."""
        chain = [next(rank for rank, status in self._statuses.items() if status != 0)]
        note = ""
        while (culprit := self._store.blamed_by(chain[-1])) is not None and culprit not in chain:
            self._wait(
                _SECONDS_FOR_CULPRIT, functools.partial(self._statuses.__contains__, culprit)
            )
            if self._statuses.get(culprit, 0) == 0:
                note = f", after rank {culprit} had left the job"
                break
            chain.append(culprit)
        rank = chain[-1]
        status = self._statuses[rank]
        how = (
            f"exited with status {status}"
            if status > 0
            else f"was killed by {_signal_name(-status)}"
        )
        message = f"rank {rank} on {socket.gethostname()} failed first: it {how}{note}"
        return Ending(status if status > 0 else 128 - status, message, rank)

    def run(self) -> Ending:
        self._wait(until=lambda: self._stop or any(self._statuses.values()))
        if self._stop is not None:
            self._wait(_SECONDS_TO_SAVE)
            return self._stop
        if not any(self._statuses.values()):
            return Ending()
        ending = self._first_cause()
        self._wait(_SECONDS_TO_NOTICE)
        self.order(signal=signal.SIGTERM)
        self._wait(_SECONDS_TO_TERMINATE)
        return ending


def _open_input(rank: int) -> int:
    """Rank 0 reads the launcher's input, so that a debugger or a prompt works there."""
    return os.dup(0) if rank == 0 else os.open(os.devnull, os.O_RDONLY)


def _fill_standard_descriptors() -> None:
    """If one was closed, as by `>&-`, whatever we open next would be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def run_job(spec: JobSpec) -> Ending:
    """Returns when no process of the job is left, and all its output has been written."""
    _fill_standard_descriptors()
    output = Output(spec.size, spec.output_directory, spec.timestamps)
    files = [[_open_input(rank), *output.open_pipes(rank)] for rank in range(spec.size)]
    ours, theirs = socket.socketpair()
    with contextlib.closing(Store(spec.size)) as store, ours:
        job = _Job(spec, store, ours)
        inherited = [theirs.detach(), *(descriptor for three in files for descriptor in three)]
        keeper_file = Path(__file__).with_name("keeper.py")
        pump = threading.Thread(target=output.pump, args=(job.on_output_error,), daemon=True)
        with job.handling_signals():
            keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", str(keeper_file), str(inherited[0])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=inherited,
                start_new_session=True,
            )
            try:
                for descriptor in inherited:
                    os.close(descriptor)
                pump.start()
                threading.Thread(target=job.listen_to_keeper, daemon=True).start()
                rendezvous = {"HOROVOD_RENDEZVOUS": store.address, "HOROVOD_SECRET_KEY": store.key}
                job.order(
                    command=spec.command,
                    environment=shared_environment(spec.size, spec.settings) | rendezvous,
                    ranks=[
                        {
                            "rank": r,
                            "environment": rank_environment(r, spec.size),
                            "files": files[r],
                        }
                        for r in range(spec.size)
                    ],
                )
                ending = job.run()
            finally:
                ours.shutdown(socket.SHUT_WR)
                keeper.wait()
        # A job that was stopped does not wait for a slow reader of its output; and if the keeper
        # was killed, a stray process may hold a pipe open for ever.
        was_stopped = ending.status != 0 and ending.rank is None
        pump.join(_SECONDS_TO_NOTICE if was_stopped or keeper.returncode != 0 else None)
    return ending
