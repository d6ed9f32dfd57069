"""The services that a Ray job's driver offers its actors, such as the store, over `auth_tcp`."""

import contextlib
import pickle
import queue
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from horovod.ray import ray_logger
from horovod.ray.relay import RelayedListener
from horovod.runner.process import descriptors
from horovod.runner.rendezvous.store import STORE_VARIABLE, Store
from horovod.runner.transport import sockets
from horovod.runner.transport.auth_tcp import AuthListener
from horovod.runner.transport.tunnel import Tunnel
from ray.util.client import ray as client

Callbacks = Sequence[Callable[[Any], object]] | None


@dataclass
class ActorSpec:
    """Each actor's resources, variables and executable."""

    cpus: float
    gpus: float
    variables: dict[str, str]
    executable: tuple[type | None, Sequence[Any] | None, Mapping[str, Any] | None] = field(
        default=(None, None, None)
    )


class Services:
    def __init__(
        self, size: int, start_timeout: float, on_close: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_close` is called, in another thread, when an actor's connection has ended."""
        descriptors.allow_for(size)
        self._cleanup = contextlib.ExitStack()
        self._on_close = on_close
        self._logged: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.store = self._open(Store(size))
        logger = self._open(sockets.Server("log", self._take_value))
        self.addresses = {STORE_VARIABLE: self.store.address}
        self.addresses[ray_logger.SERVICE_VARIABLE] = logger.address
        try:
            self._listener = self._open(self._listen(start_timeout))
        except BaseException:
            self.close()
            raise

    def _listen(self, start_timeout: float) -> AuthListener | RelayedListener:
        if client.is_connected():
            return RelayedListener(self.store.key, self._carry, start_timeout)
        return AuthListener(ray.util.get_node_ip_address(), self.store.key, self._carry)

    def _open(self, server: Any) -> Any:
        return self._cleanup.enter_context(contextlib.closing(server))

    def _carry(self, number: int, connection: socket.socket) -> None:
        descriptors.allow_for(1)  # An elastic job grows.
        Tunnel(connection.fileno(), connection.fileno(), list(self.addresses.values())).run()
        self._on_close(number)

    def _take_value(self, connection: socket.socket) -> None:
        sockets.admit(connection, self.store.key)
        self._logged.put(sockets.read_bytes(connection.fileno()))
        sockets.send_bytes(connection.fileno(), b"")

    def connect(self, actor: Any, number: int) -> Any:
        return actor.connect.remote(self._listener.ticket, number, list(self.addresses))

    def deliver_logs(self, callbacks: Callbacks) -> None:
        while not self._logged.empty():
            pickled = self._logged.get()
            for callback in callbacks or ():
                callback(pickle.loads(pickled))

    def close(self) -> None:
        self._cleanup.close()
