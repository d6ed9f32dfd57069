"""`horovodrun --status`: what each rank of a running job last completed, and now waits for.

Jobs are found through the memory files that this user's processes hold. A launcher has one with its
address and a key, and reports on all its hosts. Any other rank on this host is read from its flight
recorder.
"""

import contextlib
import glob
import json
import os
import queue
import secrets
import shlex
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from horovod.common import flight_recorder
from horovod.runner.base.job_result import JobResult
from horovod.runner.diagnostics.flight_recorder import RecorderSnapshot, describe_now
from horovod.runner.job.job_spec import JobSpec
from horovod.runner.job.supervisor import Supervisor
from horovod.runner.process.reaper import memory_file
from horovod.runner.transport import sockets

_LAUNCHERS_FILE = "horovod-launcher"
# A launcher gives its hosts 2 s, and may be busy ending the job.
_SECONDS_TO_ANSWER = 5.0


class _Report(NamedTuple):
    command: str
    jobs: list[int]  # The ids that its ranks' flight recorders have.
    lines: list[str]


@contextlib.contextmanager
def answering(spec: JobSpec, supervisor: Supervisor) -> Iterator[None]:
    """The launcher's side: answers `--status` while the context lasts."""
    key = secrets.token_hex(32)

    def serve(connection: socket.socket) -> None:
        sockets.admit(connection, key)
        answer: queue.SimpleQueue[tuple[list[int], list[str]]] = queue.SimpleQueue()
        supervisor.post(lambda: answer.put(supervisor.describe_ranks()))
        with contextlib.suppress(queue.Empty):
            jobs, lines = answer.get(timeout=_SECONDS_TO_ANSWER)
            sockets.send_message(
                connection.fileno(), _Report(shlex.join(spec.command), jobs, lines)
            )

    server = sockets.Server("status", serve)
    with contextlib.closing(server), open(memory_file(_LAUNCHERS_FILE), "w") as notice:
        print(json.dumps([os.getpid(), server.address, key]), file=notice, flush=True)
        yield


def _memory_files(name: str) -> Iterator[bytes]:
    """The contents of each memory file called `name` that this user's processes hold."""
    seen = set()
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(path) != f"/memfd:{name} (deleted)":
                continue
            with open(path, "rb") as file:
                stat, contents = (
                    os.fstat(file.fileno()),
                    file.read(flight_recorder.EXCEPTION_OFFSET),
                )
            if stat.st_uid == os.geteuid() and stat.st_ino not in seen:
                seen.add(stat.st_ino)
                yield contents


def _ask(address: str, key: str) -> _Report:
    try:
        with sockets.connect(address) as connection:
            connection.sendall(key.encode(), socket.MSG_NOSIGNAL)
            connection.settimeout(_SECONDS_TO_ANSWER)
            connection.recv(1, socket.MSG_PEEK)
            connection.settimeout(None)
            report: _Report = sockets.read_message(connection.fileno(), _Report)
    except (OSError, EOFError):
        return _Report("it does not answer; it is suspended, or ending", [], [])
    return report


def show_status(process: int | None) -> JobResult:
    """`process` picks one job: the id of its horovodrun or, if it has none, of one of its ranks."""
    reports: list[tuple[set[int], list[str]]] = []
    covered: set[int] = set()
    for notice in filter(None, _memory_files(_LAUNCHERS_FILE)):
        launcher, address, key = json.loads(notice)
        command, jobs, lines = _ask(address, key) if process in (None, launcher) else ("", [], [])
        covered.update(jobs)
        title = " ".join(command.split())[:100]
        reports.append(({launcher}, [f"horovodrun (process {launcher}): {title}", *lines]))

    others: dict[int, list[RecorderSnapshot]] = {}
    for copy in _memory_files(flight_recorder.FILE_NAME):
        snapshot = RecorderSnapshot.read(copy, time.monotonic_ns())
        if snapshot is not None and snapshot.job not in covered:
            others.setdefault(snapshot.job, []).append(snapshot)
    for snapshots in others.values():
        snapshots.sort(key=lambda snapshot: snapshot.rank)
        lines = [
            f"rank {one.rank} on {one.host} (process {one.process}): {describe_now(one)}"
            for one in snapshots
        ]
        title = f"a job of {snapshots[0].size} ranks, with {len(snapshots)} on this host"
        reports.append(({one.process for one in snapshots}, [title, *lines]))

    chosen = [lines for processes, lines in reports if process is None or process in processes]
    if not chosen:
        which = "" if process is None else f" with the process {process}"
        return JobResult(1, f"no job of yours{which} is running on this host")
    print("\n\n".join("\n  ".join(lines) for lines in chosen))
    return JobResult()
