"""Carries values from rank 0 to the `callbacks` of the executor's `run` or `execute`."""

import os

import cloudpickle

from horovod.runner.transport import sockets

SERVICE_VARIABLE = "HOROVOD_RAY_LOG_ADDRESS"


def log(info_dict: object) -> None:
    """Sends rank 0's value to the executor's `callbacks`. Anywhere else it does nothing."""
    if SERVICE_VARIABLE in os.environ and os.environ.get("HOROVOD_RANK") == "0":
        with sockets.dial(SERVICE_VARIABLE) as connection:
            sockets.send_bytes(connection.fileno(), cloudpickle.dumps(info_dict))
            sockets.read_bytes(connection.fileno())  # So that values arrive in order.
