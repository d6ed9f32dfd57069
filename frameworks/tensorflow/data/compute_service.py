"""Connects a training job to a tf.data service, and runs the service's dispatchers and workers.

Importing this module gives `tf.data.Dataset` the method `send_to_data_service`.
"""

import contextlib
import dataclasses
import json
import math
import os
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from horovod.common import basics, collectives
from horovod.tensorflow.data._registry import Addresses, ComputeClient

__all__ = ["TfDataServiceConfig", "compute_worker_fn", "send_to_data_service", "tf_data_service"]

_service = tf.data.experimental.service

# A worker learns of a finished job at its next heartbeat, and TensorFlow's default is 30 s.
_HEARTBEAT_MS = 1000
# A shared file system has no event for a file that another host has made.
_SECONDS_BETWEEN_LOOKS = 0.1


@dataclasses.dataclass(frozen=True)
class TfDataServiceConfig:
    """How to reach a data service. `timeout` limits each wait for its parts, in seconds."""

    dispatchers: int
    workers_per_dispatcher: int
    dispatcher_side: str
    addresses: Addresses
    key: bytes = dataclasses.field(repr=False)
    timeout: float = 60

    def __post_init__(self) -> None:
        for name in ("dispatchers", "workers_per_dispatcher"):
            if not isinstance(count := getattr(self, name), int) or count < 1:
                raise ValueError(f"{name} is {count!r}; it must be an int, at least 1")
        if self.dispatcher_side not in ("compute", "training"):
            raise ValueError(
                f"dispatcher_side is {self.dispatcher_side!r}; it must be 'compute' or 'training'"
            )
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout is {self.timeout!r}; it must be some seconds, above 0")

    def compute_client(self, verbose: int = 1) -> ComputeClient:
        """A client whose `shutdown()` ends the service. `verbose` is unused."""
        return ComputeClient(self.addresses, self.key)

    def to_dict(self) -> Mapping[str, Any]:
        """The fields, in a form for JSON."""
        return dataclasses.asdict(self) | {"key": self.key.hex()}

    @staticmethod
    def from_dict(config: Mapping[str, Any]) -> "TfDataServiceConfig":
        """Undoes `to_dict`."""
        addresses = {
            interface: [(str(host), int(port)) for host, port in places]
            for interface, places in config["addresses"].items()
        }
        decoded = {"addresses": addresses, "key": bytes.fromhex(config["key"])}
        return TfDataServiceConfig(**{**config, **decoded})

    def write(self, filename: str | os.PathLike[str]) -> None:
        """Replaces the file in one step. Only its owner can read it, since it holds the key."""
        folder = os.path.dirname(os.path.abspath(filename))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = os.path.join(scratch, "config")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                json.dump(self.to_dict(), file)
            os.replace(draft, filename)

    @staticmethod
    def read(
        filename: str | os.PathLike[str], wait_for_file_creation: bool = False
    ) -> "TfDataServiceConfig":
        """Reads what `write` wrote. It waits for the file for at most `HOROVOD_START_TIMEOUT`."""
        if wait_for_file_creation:
            _await_file(filename)
        with open(filename) as file:
            try:
                return TfDataServiceConfig.from_dict(json.load(file))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{filename} is not a data service's config: {error!r}") from None


def _await_file(filename: str | os.PathLike[str]) -> None:
    seconds = float(os.environ.get("HOROVOD_START_TIMEOUT") or 600)
    deadline = time.monotonic() + seconds
    while not os.path.exists(filename):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"no data service has written {filename} within {seconds:g} s, which is "
                f"HOROVOD_START_TIMEOUT; {socket.gethostname()} must share that file with it"
            )
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _check_reachable(what: str, address: str, seconds: float) -> None:
    """TensorFlow would retry in silence, for an hour or for ever."""
    host = address.removeprefix("grpc://").rpartition(":")[0]
    try:
        socket.create_connection((host, _port_of(address)), seconds).close()
    except OSError as error:
        raise ConnectionError(
            f"{socket.gethostname()} cannot reach the data service's {what} at {address} "
            f"({error}); if it is running, give the service a --network-interface that all share"
        ) from None


@contextlib.contextmanager
def _running_dispatcher(client: ComputeClient, index: int, seconds: float) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        server = _service.DispatchServer()
        cleanup.callback(server.stop)
        # Its own `target` names localhost, which is no use to other hosts.
        client.register_dispatcher(index, f"grpc://{client.own_host()}:{_port_of(server.target)}")
        try:
            yield
        finally:
            # The workers stop first: one that is retrying a call to its dispatcher cannot stop.
            with contextlib.suppress(ConnectionError):  # The compute job has ended already.
                client.retire_dispatcher(index, seconds)


def _run_worker(config: TfDataServiceConfig, client: ComputeClient, index: int) -> None:
    dispatcher = client.wait_for_dispatcher_registration(index, config.timeout)
    _check_reachable("dispatcher", dispatcher, config.timeout)
    host = client.own_host()
    server = _service.WorkerServer(
        _service.WorkerConfig(
            dispatcher_address=dispatcher.removeprefix("grpc://"),
            worker_address=f"{host}:%port%",
            heartbeat_interval_ms=_HEARTBEAT_MS,
            dispatcher_timeout_ms=round(config.timeout * 1000),
        )
    )
    try:
        address = f"{host}:{_port_of(server._address)}"  # No public member has the port.
        client.register_worker_for_dispatcher(index, basics.rank(), address)
        client.wait_for_retirement(index)
    finally:
        server.stop()
    client.remove_worker(index, basics.rank())


@contextlib.contextmanager
def tf_data_service(compute_config: TfDataServiceConfig, rank: int) -> Iterator[str]:
    """Gives the address of this training rank's dispatcher, once all its workers are up.

    A dispatcher on the training side runs until the context ends. If there is only one, rank 0
    runs it.
    """
    client, seconds = compute_config.compute_client(), compute_config.timeout
    index = rank if compute_config.dispatchers > 1 else 0
    with contextlib.ExitStack() as servers:
        if compute_config.dispatcher_side == "training" and rank == index:
            servers.enter_context(_running_dispatcher(client, index, seconds))
        dispatcher = client.wait_for_dispatcher_registration(index, seconds)
        _check_reachable("dispatcher", dispatcher, seconds)
        for worker in client.wait_for_dispatcher_worker_registration(index, seconds):
            _check_reachable("worker", worker, seconds)
        yield dispatcher


def send_to_data_service(
    dataset: Any,
    compute_config: TfDataServiceConfig,
    rank: int,
    size: int | None = None,
    processing_mode: Any = "distributed_epoch",
    reuse_dataset: bool = False,
    round_robin: bool = False,
) -> Any:
    """A dataset with the same elements, which the service's workers compute.

    With `reuse_dataset`, the ranks of one dispatcher share the elements: first come, first served,
    or in turn with `round_robin`, which needs `size` and an endless dataset.
    """
    if compute_config.dispatcher_side == "training":
        raise RuntimeError(
            "this service's dispatchers run in the training job, and send_to_data_service cannot "
            "keep one running; use `with tf_data_service(config, rank) as address:`"
        )
    if round_robin and not reuse_dataset:
        warnings.warn("round_robin does nothing without reuse_dataset=True", stacklevel=2)
    # A rank with a dispatcher of its own would wait for ever for the others' turns.
    takes_turns = reuse_dataset and round_robin and compute_config.dispatchers == 1
    if takes_turns and size is None:
        raise ValueError("round_robin needs size, the number of training ranks")
    turns = {"consumer_index": rank, "num_consumers": size} if takes_turns else {}
    with tf_data_service(compute_config, rank) as dispatcher:
        job = "job" if reuse_dataset else None
        return dataset.apply(_service.distribute(processing_mode, dispatcher, job, **turns))


tf.data.Dataset.send_to_data_service = send_to_data_service


def compute_worker_fn(compute_config: TfDataServiceConfig) -> None:
    """Runs a worker on every rank, and any dispatchers, until a client shuts the service down."""
    basics.init()
    dispatchers, each = compute_config.dispatchers, compute_config.workers_per_dispatcher
    if basics.size() != dispatchers * each:
        raise ValueError(
            f"the data service has {basics.size()} ranks, and its config is for {dispatchers} "
            f"dispatchers with {each} workers each"
        )
    client = compute_config.compute_client()
    index, position = divmod(basics.rank(), each)
    with contextlib.ExitStack() as servers:
        if compute_config.dispatcher_side == "compute" and position == 0:
            servers.enter_context(_running_dispatcher(client, index, compute_config.timeout))
        _run_worker(compute_config, client, index)
        client.wait_for_shutdown()
    # A barrier with a name, since the registry must outlive every rank's last request.
    collectives.allgather_object(None, "data_service.stopped")
