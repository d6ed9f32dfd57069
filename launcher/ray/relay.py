"""Carries the actors' connections to a Ray Client driver, which the cluster may not reach.

An actor on the head node listens in the driver's place. The driver fetches what has arrived, and
hands over its answers, by calls to that actor. Each connection is a tunnel, whose windows bound the
data that waits here.
"""

import contextlib
import functools
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

import ray
from horovod.ray.nodes import HEAD_RESOURCE
from horovod.runner.process import descriptors
from horovod.runner.transport import sockets
from horovod.runner.transport.auth_tcp import AuthListener, Ticket

# A connection's number, and its next bytes. No bytes mean that it has ended.
Chunk = tuple[int, bytes]

_CHUNK_SIZE = 1 << 16
# A fetch that finds nothing returns after this long, so that its thread can notice the job's end.
_SECONDS_PER_FETCH = 5.0


class _Switchboard:
    """Turns numbered connections into chunks, and back."""

    def __init__(self) -> None:
        self.connections: dict[int, socket.socket] = {}  # Ended ones stay, as no number recurs.
        self._chunks: queue.SimpleQueue[Chunk] = queue.SimpleQueue()

    def read(self, number: int, connection: socket.socket) -> None:
        """Returns when the connection has ended."""
        self.connections[number] = connection
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(_CHUNK_SIZE):
                self._chunks.put((number, data))
        self._chunks.put((number, b""))

    def fetch(self) -> list[Chunk]:
        chunks = []
        with contextlib.suppress(queue.Empty):
            chunks.append(self._chunks.get(timeout=_SECONDS_PER_FETCH))
            while True:
                chunks.append(self._chunks.get_nowait())
        return chunks

    def deliver(self, chunks: list[Chunk]) -> None:
        for number, data in chunks:
            with contextlib.suppress(OSError):  # `read` reports the end.
                if data:
                    self.connections[number].sendall(data, socket.MSG_NOSIGNAL)
                else:
                    self.connections[number].shutdown(socket.SHUT_RDWR)


class HorovodRelay(_Switchboard):
    """The actor."""

    def listen(self, key: str) -> Ticket:
        def serve(number: int, connection: socket.socket) -> None:
            descriptors.allow_for(1)
            self.read(number, connection)

        return AuthListener(ray.util.get_node_ip_address(), key, serve).ticket


class RelayedListener:
    """Like `AuthListener`, for a Ray Client driver."""

    def __init__(
        self, key: str, serve: Callable[[int, socket.socket], None], seconds: float
    ) -> None:
        self._serve = serve
        self._board = _Switchboard()
        self._has_ended = threading.Event()
        # One call to `fetch` and one to `deliver` are under way at a time.
        options = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}, "max_concurrency": 2}
        self._actor = ray.remote(HorovodRelay).options(**options).remote()
        try:
            self.ticket: Ticket = ray.get(self._actor.listen.remote(key), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            ray.kill(self._actor)
            raise TimeoutError(
                f"Ray has not started an actor on its head node within {seconds:g} s, which is "
                "placement_group_timeout_s; a job under Ray Client needs one there"
            ) from None
        for step in (self._bring_in, self._send_out):
            sockets.start_thread(functools.partial(self._repeat, step))

    def _repeat(self, step: Callable[[], None]) -> None:
        # Ray raises many kinds of error when the actor or the client's connection is lost. Each
        # ends the connections, at both ends, and the job reports that as it would over TCP.
        with contextlib.suppress(Exception):
            while not self._has_ended.is_set():
                step()
        self.close()

    def _call(self, method: str, *arguments: object) -> Any:
        # Not `ray.get`, which after `ray.shutdown()` would start a new Ray on this machine.
        return getattr(self._actor, method).remote(*arguments).future().result()

    def _bring_in(self) -> None:
        chunks: list[Chunk] = self._call("fetch")
        for number in {number for number, _ in chunks} - self._board.connections.keys():
            ours, theirs = socket.socketpair()
            ours.setblocking(True)
            self._board.connections[number] = ours
            sockets.start_thread(functools.partial(self._board.read, number, ours))
            sockets.start_thread(functools.partial(self._serve_and_close, number, theirs))
        self._board.deliver(chunks)

    def _serve_and_close(self, number: int, connection: socket.socket) -> None:
        with connection:
            self._serve(number, connection)

    def _send_out(self) -> None:
        if chunks := self._board.fetch():
            self._call("deliver", chunks)

    def close(self) -> None:
        if self._has_ended.is_set():
            return
        self._has_ended.set()
        for connection in list(self._board.connections.values()):
            sockets.hang_up(connection)
        with contextlib.suppress(Exception):  # If the client is cut off, Ray ends its actors.
            if ray.is_initialized():
                ray.kill(self._actor)
