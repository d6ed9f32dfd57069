"""A worker's side of an elastic job: it asks the launcher which ranks there are now."""

import contextlib
import os
import socket
import sys
import threading

from horovod.common import _core
from horovod.common import elastic_protocol as protocol
from horovod.common import process_sets as sets
from horovod.common.exceptions import HorovodInternalError
from horovod.common.job import Job, Place
from horovod.common.process_sets import ProcessSet

ADDRESS_VARIABLE = "HOROVOD_ELASTIC_ADDRESS"
WORKER_VARIABLE = "HOROVOD_WORKER"
NUMBER_VARIABLE = "HOROVOD_MEMBERSHIP"
VARIABLES = (ADDRESS_VARIABLE, WORKER_VARIABLE, NUMBER_VARIABLE)

_PLACE = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


class _Link:
    """The connection to the elastic driver. One thread at a time uses it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.number = 0  # The membership that this worker is in.
        # The version of this worker's state: its commits, and the membership that last synced it.
        self.version: list[int] | None = None
        self.commits_of_source = 0
        self.is_handover = False
        self._noticed = 0
        self._unread = b""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(True)
        try:
            self._socket.connect(f"\0{address.removeprefix('@')}")
            self._socket.sendall(os.environ["HOROVOD_SECRET_KEY"].encode())
        except OSError as error:
            raise RuntimeError(f"init: cannot reach this elastic job's launcher: {error}") from None
        self.tell(protocol.Hello(int(os.environ[WORKER_VARIABLE])))

    def tell(self, message: protocol.Hello | protocol.Report) -> None:
        with contextlib.suppress(ConnectionError):  # The next `read` reports it.
            self._socket.sendall(protocol.encode(message), socket.MSG_NOSIGNAL)

    def read(self, flags: int = 0) -> protocol.Answer:
        """The next message that is not a notice."""
        while True:
            while b"\n" not in self._unread:
                data = b""
                with contextlib.suppress(ConnectionError):
                    data = self._socket.recv(1 << 16, flags)
                if not data:
                    raise RuntimeError("this elastic job's launcher has ended, or given it up")
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            message: protocol.Answer | protocol.ResetNotice = protocol.decode(
                line, protocol.Answer | protocol.ResetNotice
            )
            if not isinstance(message, protocol.ResetNotice):
                return message
            self._noticed = message.membership

    def has_notice(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self.read(socket.MSG_DONTWAIT)
        return self._noticed == self.number


_links: dict[str, _Link] = {}  # A process that Ray keeps may be in one job after another.


def is_elastic() -> bool:
    return bool(os.environ.get(ADDRESS_VARIABLE))


def _link() -> _Link:
    address = os.environ[ADDRESS_VARIABLE]
    if address not in _links:
        _links[address] = _Link(address)
    return _links[address]


def _start_core(process_sets: list[ProcessSet], everyones: list[list[int]]) -> None:
    """Gives the process sets rank 0's lists of ranks. A set that does not fit is left empty."""
    process_sets[len(everyones) :] = []
    process_sets += [ProcessSet([]) for _ in everyones[len(process_sets) :]]
    size = 0 if Job.is_alone else int(os.environ["HOROVOD_SIZE"])
    _core.init([], [ranks * (max(ranks, default=0) < size) for ranks in everyones], None, None)
    Job.place = Place(*_core.place())
    if Job.is_alone:
        Job.place = Place._make([*(int(os.environ[f"HOROVOD_{name}"]) for name in _PLACE), 1])
    for process_set, ranks in zip(process_sets, everyones, strict=True):
        process_set.ranks = ranks
    sets.register_initial(process_sets)
    Job.active = True
    Job.thread = threading.get_ident()


def join(
    process_sets: list[ProcessSet],
    *,
    is_starting: bool = False,
    has_failed: bool = False,
    has_finished: bool = False,
) -> bool:
    """Enters the next membership, whose rank 0 holds the newest state; or exits, if dismissed.

    A worker that `is_starting` while the job runs gets a world of its own for now, so that its
    set-up holds nobody up. Returns whether every worker has finished its function.
    """
    link = _link()
    while True:
        own_sets = [one.ranks for one in process_sets]
        request = protocol.JoinRequest(
            link.version, own_sets, is_starting, has_failed, has_finished
        )
        link.tell(request)
        answer = link.read()
        if isinstance(answer, protocol.Refusal):
            raise ValueError(f"init: {answer.reason}")
        if isinstance(answer, protocol.Dismissal):
            sys.exit(0)

        os.environ.update(answer.environment)
        link.number = int(os.environ[NUMBER_VARIABLE])
        link.commits_of_source = answer.commits
        link.is_handover = answer.is_handover
        if answer.is_founding:
            link.version = [0, 0]
        Job.is_alone = link.number == 0
        try:
            _start_core(process_sets, own_sets if answer.sets is None else answer.sets)
        except HorovodInternalError as error:
            has_failed = True
            note_error(error)
        else:
            return answer.have_finished


def has_notice() -> bool:
    """Whether the launcher wants this membership to end, at a commit."""
    return is_elastic() and not Job.is_alone and _link().has_notice()


def is_handover() -> bool:
    """Whether this membership is only for the sync, after which its rank 0 leaves."""
    return is_elastic() and _link().is_handover


def note_running(is_running: bool) -> None:
    if is_elastic() and not Job.is_alone:
        _link().tell(protocol.RunState(is_done=not is_running))


def note_error(error: Exception) -> None:
    _link().tell(protocol.ErrorCaught(str(error)))


def note_synced() -> None:
    if is_elastic():
        _link().version = [_link().commits_of_source, _link().number]


def note_commit() -> None:
    if is_elastic() and (version := _link().version) is not None:
        version[0] += 1
