"""The parent of a host's ranks, which makes sure that nothing outlives the job.

`start` runs this file by its path, in isolated mode, so it uses the standard library only.
It is a process of its own so that it survives even a SIGKILL of the launcher, and it adopts every
orphaned descendant, so that none escapes by starting a session. It talks in lines of JSON on the
socket whose descriptor is its first argument; the others are three descriptors for each rank:

    from the launcher   {"command", "environment", "ranks": [{"rank", "environment"}]}
                        then any number of {"signal"}; closing the socket ends everything
    to the launcher     {"rank", "pid"}, {"rank", "status"}, or {"rank", "status", "error"};
                        and {"signal"} when it has sent one
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
# Helpers that end with their parent, such as a `tee` or multiprocessing's resource tracker, get a
# moment to finish before they are asked to, and another before they are killed.
_SECONDS_TO_FINISH = 0.5
_SECONDS_TO_END = 1.5
# A scheduler that signals every process of a job reaches the ranks and the launcher by itself.
_IGNORED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def survive_signals() -> None:
    for name in _IGNORED:
        # Not SIG_IGN, which the ranks would inherit; unless it is so already, as under nohup.
        if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], lambda *_: None)


def _reap(on_exit: Callable[[int, int], None]) -> bool:
    """Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
            on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def end_descendants(at_once: bool = True) -> None:
    # Only our own children are signalled, whose ids cannot be reused before we reap them. As
    # each dies, its children become ours.
    start = time.monotonic()
    asked: set[int] = set()
    while _reap(lambda *_: None):
        waited = time.monotonic() - start
        overdue = waited > _SECONDS_TO_END
        for pid in _children() if waited > _SECONDS_TO_FINISH or at_once else ():
            if overdue or pid not in asked:
                asked.add(pid)
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
        time.sleep(0.01)


class Keeper:
    def __init__(self, launcher: socket.socket, files: list[int]) -> None:
        self._launcher = launcher
        self._files = files
        self._ranks: dict[int, int] = {}  # Those still running, by process id.
        self._processes: list[subprocess.Popen[bytes]] = []  # A dropped one would reap itself.
        self._signalled: set[int] = set()
        self._outlived: dict[int, int] = {}  # Statuses that are yet to be reported.

    def _tell(self, **event: object) -> None:
        with contextlib.suppress(OSError):
            self._launcher.sendall(json.dumps(event).encode() + b"\n")

    def _start(self, job: dict[str, Any]) -> None:
        for rank in job["ranks"]:
            stdin, stdout, stderr, *self._files = self._files
            try:
                process = subprocess.Popen(
                    job["command"],
                    env=job["environment"] | rank["environment"],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    close_fds=False,  # Those that can be inherited are meant for the ranks.
                    start_new_session=True,
                )
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                self._tell(rank=rank["rank"], status=status, error=error.strerror)
            else:
                self._processes.append(process)
                self._ranks[process.pid] = rank["rank"]
                self._tell(rank=rank["rank"], pid=process.pid)
            for descriptor in (stdin, stdout, stderr):
                os.close(descriptor)

    def _on_exit(self, pid: int, status: int) -> None:
        if pid in self._ranks:
            self._outlived[pid] = status

    def _report_exits(self) -> None:
        for pid, status in list(self._outlived.items()):
            # A wrapper script dies of the signal at once, while its program saves a checkpoint.
            with contextlib.suppress(OSError):
                if -status in self._signalled:
                    os.killpg(pid, 0)
                    continue
            self._tell(rank=self._ranks.pop(pid), status=self._outlived.pop(pid))

    def _obey(self, order: dict[str, Any]) -> None:
        if "command" in order:
            self._start(order)
            return
        self._signalled.add(order["signal"])
        for pid in self._ranks:
            with contextlib.suppress(OSError):
                os.killpg(pid, order["signal"])
        self._tell(signal=order["signal"])

    def serve(self) -> None:
        wakeups, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.detach(), warn_on_full_buffer=False)
        self._wakeups = wakeups  # Open for as long as signals can come.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()
        poller.register(self._launcher, select.POLLIN)
        poller.register(wakeups, select.POLLIN)
        pending = b""
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == wakeups.fileno():
                    wakeups.recv(4096)
                    _reap(self._on_exit)
                    self._report_exits()
                    continue
                try:
                    data = self._launcher.recv(1 << 16)
                except ConnectionError:
                    return
                if not data:
                    return
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    self._obey(json.loads(os.fsdecode(line)))

    def end_everything(self) -> None:
        end_descendants(at_once=bool(self._ranks))


def start(
    files: Sequence[Sequence[int]], inherited: Sequence[int] = ()
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Hands `files` over to a new keeper. Each of its ranks will also inherit `inherited`."""
    ours, theirs = socket.socketpair()
    handed = [theirs.detach(), *(descriptor for three in files for descriptor in three)]
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *map(str, handed)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[*handed, *inherited],
            start_new_session=True,
        )
    finally:
        for descriptor in handed:
            os.close(descriptor)
    ours.setblocking(True)
    return process, ours


def main() -> None:
    adopt_orphans()
    survive_signals()
    launcher, *files = map(int, sys.argv[1:])
    for descriptor in (launcher, *files):
        os.set_inheritable(descriptor, False)
    keeper = Keeper(socket.socket(fileno=launcher), files)
    try:
        keeper.serve()
    finally:
        keeper.end_everything()


if __name__ == "__main__":
    main()
