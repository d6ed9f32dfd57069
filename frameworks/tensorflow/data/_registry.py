"""The registry through which a data service's dispatchers, workers and trainers find one another.

Each request has a TCP connection of its own, authenticated by the service's key. It is one line of
JSON, and so is its answer. No data passes through here.
"""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from horovod.common import messages
from horovod.runner.common.util.timeout import TimeoutException
from horovod.runner.placement.network import Links
from horovod.runner.transport.auth_tcp import AuthListener, Ticket

Addresses = Mapping[str, Sequence[tuple[str, int]]]  # By interface, the preferred one first.

_LONGEST_LINE = 1 << 20
# The registry answers at once, or when the request's own time is up; this is for a frozen one.
_SECONDS_TO_ANSWER = 30


class AddDispatcher(NamedTuple):
    dispatcher: int
    address: str


class AddWorker(NamedTuple):
    dispatcher: int
    worker: int
    address: str


class AwaitDispatcher(NamedTuple):
    dispatcher: int
    seconds: float


class AwaitWorkers(NamedTuple):
    dispatcher: int
    seconds: float


class RetireDispatcher(NamedTuple):
    """Answered once its workers have stopped, or the time is up."""

    dispatcher: int
    seconds: float


class AwaitRetirement(NamedTuple):
    """Answered once the dispatcher is retiring, or the service is shut down."""

    dispatcher: int


class RemoveWorker(NamedTuple):
    dispatcher: int
    worker: int


class Shutdown(NamedTuple):
    pass


class AwaitShutdown(NamedTuple):
    pass


class Done(NamedTuple):
    addresses: str = ""  # Of those that were waited for, with spaces between them.


class Failed(NamedTuple):
    kind: str  # A key of `_ERRORS`.
    reason: str


Starting = AddDispatcher | AddWorker | AwaitDispatcher | AwaitWorkers
Request = Starting | RetireDispatcher | AwaitRetirement | RemoveWorker | Shutdown | AwaitShutdown


_ERRORS: dict[str, type[Exception]] = {
    one.__name__: one for one in (IndexError, ValueError, ConnectionError, TimeoutException)
}


def _send(connection: socket.socket, message: NamedTuple) -> None:
    line = json.dumps(messages.to_list(message)).encode() + b"\n"
    connection.sendall(line, socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket, expected: Any) -> Any:
    with connection.makefile("rb") as lines:
        if not (line := lines.readline(_LONGEST_LINE)):
            raise ConnectionError("it closed the connection")
    message = messages.from_list(json.loads(line), expected)
    if list(map(type, message)) != list(type(message).__annotations__.values()):
        raise ValueError(f"{message} has a field of the wrong type")
    return message


def _likeliest_first(addresses: dict[str, str]) -> list[str]:
    """The interfaces, by how likely other hosts are to reach them: a container bridge is no use."""
    of_host_name = []
    with contextlib.suppress(OSError):
        of_host_name = socket.gethostbyname_ex(socket.gethostname())[2]
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    default = [route[0] for route in routes if route[1] == "00000000"]
    return sorted(
        addresses,
        key=lambda name: (name == "lo", addresses[name] not in of_host_name, name not in default),
    )


def _own_addresses() -> dict[str, str]:
    """By interface. This host's dispatchers and workers will advertise the first."""
    links = Links.here()
    usable = {name: address for name, address in links.addresses.items() if name in links.running}
    if named := os.environ.get("HOROVOD_GLOO_IFACE"):
        names = [name for name in map(str.strip, named.split(",")) if name in usable]
    else:
        names = _likeliest_first(usable)
    if not names:
        raise ValueError(
            f"the data service needs an IPv4 address on {named or 'some interface'}, and "
            f"{socket.gethostname()} has them on: {', '.join(usable) or 'none'}"
        )
    return {name: usable[name] for name in names}


class ComputeService:
    """The registry. It serves from threads of its own until `shutdown()`."""

    def __init__(self, dispatchers: int, workers_per_dispatcher: int, key: bytes) -> None:
        self._workers_per_dispatcher = workers_per_dispatcher
        self._dispatchers = [""] * dispatchers
        self._workers: list[dict[int, str]] = [{} for _ in range(dispatchers)]
        self._retiring: set[int] = set()
        self._is_shut_down = False
        self._changed = threading.Condition()
        self._hosts = _own_addresses()
        host, *others = self._hosts.values()
        self._listener = AuthListener("0.0.0.0" if others else host, key.hex(), self._serve)

    def addresses(self) -> Addresses:
        return {name: [(host, self._listener.ticket.port)] for name, host in self._hosts.items()}

    def shutdown(self) -> None:
        self._release_waiters()
        self._listener.close()

    def _release_waiters(self) -> None:
        with self._changed:
            self._is_shut_down = True
            self._changed.notify_all()

    def _serve(self, _: int, connection: socket.socket) -> None:
        connection.settimeout(_SECONDS_TO_ANSWER)
        request = _receive(connection, Request)
        if isinstance(request, Shutdown):
            _send(connection, Done())  # First, since this process may exit once it is released.
            self._release_waiters()
            return
        answer: Done | Failed
        try:
            with self._changed:
                answer = Done(" ".join(self._answer(request)))
        except tuple(_ERRORS.values()) as error:
            answer = Failed(type(error).__name__, str(error))
        _send(connection, answer)

    def _answer(self, request: Any) -> list[str]:
        if isinstance(request, AwaitShutdown):
            self._changed.wait_for(lambda: self._is_shut_down)
            return []
        index, count = request.dispatcher, len(self._dispatchers)
        if not 0 <= index < count:
            raise IndexError(
                f"the data service has {count} dispatchers, so none for rank {index}; start it "
                "with --dispatchers 1, or with one for each training rank"
            )
        workers, wanted = self._workers[index], self._workers_per_dispatcher
        if isinstance(request, AwaitDispatcher):
            self._wait(request, lambda: "" if self._dispatchers[index] else f"dispatcher {index}")
            return [self._dispatchers[index]]
        if isinstance(request, AwaitWorkers):
            whose = f"of the {wanted} workers of dispatcher {index}"
            self._wait(
                request, lambda: f"{wanted - len(workers)} {whose}" if len(workers) < wanted else ""
            )
            return list(workers.values())
        if isinstance(request, AwaitRetirement):
            self._changed.wait_for(lambda: self._is_shut_down or index in self._retiring)
        elif isinstance(request, RetireDispatcher):
            self._retiring.add(index)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not workers, request.seconds)
        elif isinstance(request, RemoveWorker):
            workers.pop(request.worker, None)
        elif isinstance(request, AddWorker):
            workers[request.worker] = request.address
        elif self._dispatchers[index] in ("", request.address):
            self._dispatchers[index] = request.address
        else:
            raise ValueError(
                f"dispatcher {index} has already been started, at {self._dispatchers[index]}, and "
                "its workers cannot move to another; start a new data service"
            )
        self._changed.notify_all()
        return []

    def _wait(self, request: AwaitDispatcher | AwaitWorkers, missing: Callable[[], str]) -> None:
        if not self._changed.wait_for(lambda: self._is_shut_down or not missing(), request.seconds):
            raise TimeoutException(
                f"{missing()} did not join the data service within {request.seconds:g} s; start "
                "both jobs sooner after one another, or raise the service's --timeout"
            )
        if missing():
            raise ConnectionError(f"the data service was shut down before {missing()} had joined")


class ComputeClient:
    """A client of the registry. Its methods raise ConnectionError if that cannot be reached."""

    def __init__(self, compute_addresses: Addresses, key: bytes) -> None:
        places = [place for some in compute_addresses.values() for place in some]
        self._tickets = [Ticket(host, port, key.hex()) for host, port in places]

    def _connect(self) -> socket.socket:
        failures = []
        for ticket in self._tickets:
            try:
                connection = ticket.connect(0)
            except ConnectionError as error:
                failures.append(f"{ticket.host}:{ticket.port} ({error.__context__})")
            else:
                self._tickets = [ticket]
                return connection
        raise ConnectionError(
            f"{socket.gethostname()} cannot reach the data service at {' or '.join(failures)}; it "
            "may have ended, or its config file may be left from an earlier run"
        )

    def _ask(self, request: Request) -> list[str]:
        with self._connect() as connection:
            # A worker waits for as long as the service runs, and ends with its own job.
            if not isinstance(request, AwaitRetirement | AwaitShutdown):
                connection.settimeout(getattr(request, "seconds", 0) + _SECONDS_TO_ANSWER)
            try:
                _send(connection, request)
                answer: Done | Failed = _receive(connection, Done | Failed)
            except OSError as error:
                raise ConnectionError(
                    f"the data service at {self._tickets[0].host} did not answer {request}: {error}"
                ) from None
        if isinstance(answer, Failed):
            raise _ERRORS[answer.kind](answer.reason)
        return answer.addresses.split()

    def own_host(self) -> str:
        """This host's address on the network that it shares with the registry."""
        with self._connect() as connection:
            return str(connection.getsockname()[0])

    def register_dispatcher(self, dispatcher_id: int, dispatcher_address: str) -> None:
        self._ask(AddDispatcher(int(dispatcher_id), dispatcher_address))

    def wait_for_dispatcher_registration(self, dispatcher_id: int, timeout: float) -> str:
        return self._ask(AwaitDispatcher(int(dispatcher_id), float(timeout)))[0]

    def register_worker_for_dispatcher(
        self, dispatcher_id: int, worker_id: int, address: str = ""
    ) -> None:
        self._ask(AddWorker(int(dispatcher_id), int(worker_id), address))

    def wait_for_dispatcher_worker_registration(
        self, dispatcher_id: int, timeout: float
    ) -> list[str]:
        """Returns the workers' addresses."""
        return self._ask(AwaitWorkers(int(dispatcher_id), float(timeout)))

    def retire_dispatcher(self, dispatcher_id: int, timeout: float) -> None:
        self._ask(RetireDispatcher(int(dispatcher_id), float(timeout)))

    def wait_for_retirement(self, dispatcher_id: int) -> None:
        self._ask(AwaitRetirement(int(dispatcher_id)))

    def remove_worker(self, dispatcher_id: int, worker_id: int) -> None:
        self._ask(RemoveWorker(int(dispatcher_id), int(worker_id)))

    def shutdown(self) -> None:
        """Ends the data service's job."""
        self._ask(Shutdown())

    def wait_for_shutdown(self) -> None:
        self._ask(AwaitShutdown())
