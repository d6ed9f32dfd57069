"""Carries values from the ranks to the `callbacks` of the executor's `run` or `execute`."""

import os

import cloudpickle

from horovod.common import membership
from horovod.runner.transport import sockets

SERVICE_VARIABLE = "HOROVOD_RAY_LOG_ADDRESS"


def log(info_dict: object) -> None:
    """Sends a value to the executor's `callbacks`, from rank 0 or from any elastic worker."""
    is_heard = membership.is_elastic() or os.environ.get("HOROVOD_RANK") == "0"
    if is_heard and SERVICE_VARIABLE in os.environ:
        with sockets.dial(SERVICE_VARIABLE) as connection:
            sockets.send_bytes(connection.fileno(), cloudpickle.dumps(info_dict))
            sockets.read_bytes(connection.fileno())  # So that values arrive in order.
