"""The job's state on the Python side. It is plain data, so that torch.compile can trace it."""

import os
import socket
import threading
from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    is_homogeneous: int


class Job:
    place: Place | None = None
    # Whether this process can run collectives: it has called init() and is not a forked child.
    active = False
    thread = threading.main_thread().ident  # The one that has called init().
    # In an elastic job: this worker is not connected to the others, and `place` is what it expects.
    is_alone = False
    # Incremented by each elastic reset, which voids any half-finished step.
    resets = 0
    process = 0  # The id of the process that has called init(), even if that failed.
    has_had_peers = False  # It has left a world of several ranks.


def place() -> Place:
    if Job.place is None:
        raise ValueError("Horovod has not been initialized; call hvd.init() first")
    return Job.place


def host_name() -> str:
    """This host's name, as it appears in the core's messages."""
    name = os.environ.get("HOROVOD_HOSTNAME", "")
    return socket.gethostname() if name in ("", "localhost") else name
