"""Watches a job's ranks, passes signals on, and judges how the job ended."""

import contextlib
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from horovod.runner.sites import Event, Site
from horovod.runner.spec import Ending, JobSpec, NotStarted, tell_user
from horovod.runner.store import Store

# A rank that raises may still be tearing Python down when the ranks that waited for it have exited.
_SECONDS_FOR_CULPRIT = 5.0
# Time for the survivors to raise and print an error of their own.
SECONDS_TO_NOTICE = 1.0
# From SIGTERM to SIGKILL, after a failure.
_SECONDS_TO_TERMINATE = 3.0
# The same when the user or a scheduler stops the job: time to save a checkpoint.
_SECONDS_TO_SAVE = 30.0
# For an order to reach every host, before the launcher suspends the threads that carry it.
_SECONDS_TO_SUSPEND = 5.0

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def describe_status(status: int) -> str:
    """`status` is negative for a signal."""
    if status < 0:
        return f"was killed by {_signal_name(-status)}"
    return f"exited with status {status}"


def exit_status(status: int) -> int:
    return 128 - status if status < 0 else status


class Supervisor:
    """Other threads and signal handlers only `post` calls, which are made inside `wait`."""

    def __init__(self, spec: JobSpec, store: Store) -> None:
        self._spec = spec
        self._store = store
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sites: list[Site] = []  # Those whose keepers are still there.
        self._suspended: set[Site] = set()
        self._hosts: dict[int, str] = {}
        self._statuses: dict[int, int] = {}  # In order of exit; negative for a signal.
        self._lost: dict[int, Callable[[], Ending]] = {}  # Ranks whose status will never come.
        self.stop: Ending | None = None  # Why the launcher itself ends the job.
        self._impatient = False

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def posting(self, handle: Callable[[Event | None], None]) -> Callable[[Event | None], None]:
        return lambda event: self.post(functools.partial(handle, event))

    def say(self, text: str) -> None:
        if self._spec.verbose:
            tell_user(text)

    def wait(self, seconds: float | None, until: Callable[[], object]) -> bool:
        """Makes the posted calls until `until()`, which it returns, or until the time is up."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not (until() or self._impatient):
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            try:
                call = self._calls.get(timeout=left and min(left, threading.TIMEOUT_MAX))
            except queue.Empty:
                break
            call()
        return bool(until())

    def wait_while_starting(self, deadline: float, until: Callable[[], object]) -> bool:
        self.wait(deadline - time.monotonic(), lambda: self.stop or until())
        if self.stop is not None:
            raise NotStarted(self.stop)
        return bool(until())

    def start_ranks(
        self,
        site: Site,
        environment: dict[str, str],
        places: dict[int, dict[str, str]],
        host: str,
        explain_loss: Callable[[], Ending],
        on_success: Callable[[], None] | None = None,
    ) -> None:
        """`on_success` is called for each of these ranks that exits with status 0."""

        def handle(event: Event | None) -> None:
            if event is None:
                self._sites.remove(site)
                for rank in sorted(places.keys() - self._statuses.keys()):
                    self._lost[rank] = explain_loss
                    self._on_exit(rank, 1)
                return
            self._on_event(site, event)
            if on_success and event.get("status") == 0:
                on_success()

        self._sites.append(site)
        self._hosts |= dict.fromkeys(places, host)
        site.watch(self.posting(handle))
        ranks = [{"rank": rank, "environment": place} for rank, place in places.items()]
        program, *arguments = self._spec.command
        command = [site.facts.python if program == sys.executable else program, *arguments]
        site.order(command=command, environment=environment, ranks=ranks)

    def _on_event(self, site: Site, event: Event) -> None:
        if event.get("signal") == signal.SIGSTOP:
            self._suspended.add(site)
        elif "pid" in event:
            rank = event["rank"]
            self.say(f"rank {rank} is process {event['pid']} on {self._hosts[rank]}")
        elif "status" in event:
            self._on_exit(event["rank"], event["status"])
        if "error" in event:
            program = self._spec.command[0]
            message = f"cannot run '{program}': {event['error']}"
            if len(self._spec.hosts) > 1:
                message += f", on {self._hosts[event['rank']]}"
            if program.endswith(".py"):
                message += "; put `python` before a script's name"
            self._request_stop(Ending(event["status"], message), signal.SIGKILL)

    def _on_exit(self, rank: int, status: int) -> None:
        self._statuses[rank] = status
        self._store.rank_exited(rank)

    def _signal_ranks(self, number: int) -> None:
        for site in self._sites:
            site.order(signal=number)

    def _request_stop(self, ending: Ending, number: int) -> None:
        if self.stop is None:
            self.stop = ending
            self._signal_ranks(number)

    def on_output_error(self, error: OSError) -> None:
        # As for any program, a reader that has seen enough (`| head`) ends it without a word.
        closed = isinstance(error, BrokenPipeError)
        ending = Ending(128 + signal.SIGPIPE) if closed else Ending(1, f"cannot write: {error}")
        self.post(lambda: self._request_stop(ending, signal.SIGTERM))

    def _on_signal(self, number: int) -> None:
        if number in _PASSED_SIGNALS:
            self._signal_ranks(number)
        elif number == signal.SIGTSTP:
            # The ranks have sessions of their own, which the terminal does not stop.
            self._suspended.clear()
            self._signal_ranks(signal.SIGSTOP)
            self.wait(_SECONDS_TO_SUSPEND, lambda: self._suspended.issuperset(self._sites))
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_ranks(signal.SIGCONT)
        elif self.stop is not None and number == signal.SIGINT:
            self._impatient = True
        else:
            self._request_stop(Ending(128 + number, f"stopped by {_signal_name(number)}"), number)

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        def handler(number: int, _: object) -> None:
            self.post(lambda: self._on_signal(number))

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

    def _wait_for_ranks(self, seconds: float | None, until: Callable[[], object] = bool) -> None:
        self.wait(seconds, lambda: until() or len(self._statuses) == self._spec.size)

    def _first_cause(self) -> Ending:
        """The first rank to fail, unless it failed because of another that has failed too."""
        chain = [next(rank for rank, status in self._statuses.items() if status != 0)]
        note = ""
        while (culprit := self._store.blamed_by(chain[-1])) is not None and culprit not in chain:
            if chain[-1] in self._lost:
                break
            self._wait_for_ranks(
                _SECONDS_FOR_CULPRIT, functools.partial(self._statuses.__contains__, culprit)
            )
            if self._statuses.get(culprit, 0) == 0:
                note = f", after rank {culprit} had left the job"
                break
            chain.append(culprit)
        rank = chain[-1]
        if rank in self._lost:
            return self._lost[rank]()
        status = self._statuses[rank]
        how = describe_status(status)
        message = f"rank {rank} on {self._hosts[rank]} failed first: it {how}{note}"
        return Ending(exit_status(status), message, rank)

    def run(self) -> Ending:
        """Returns when the ranks have exited, or have had their time to."""
        self._wait_for_ranks(None, lambda: self.stop or any(self._statuses.values()))
        if self.stop is not None:
            self._wait_for_ranks(_SECONDS_TO_SAVE)
            return self.stop
        if not any(self._statuses.values()):
            return Ending()
        ending = self._first_cause()
        self._wait_for_ranks(SECONDS_TO_NOTICE)
        self._signal_ranks(signal.SIGTERM)
        self._wait_for_ranks(_SECONDS_TO_TERMINATE)
        return ending
