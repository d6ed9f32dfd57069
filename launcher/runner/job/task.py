"""What each rank of `horovod.run` runs: it fetches the call, makes it, and sends the outcome.

The launcher sends `Caller` and the pickled call. The rank sends `Outcome` and the pickled result or
exception, and waits for an empty message, so that the launcher has the outcome before it exits.
"""

import contextlib
import os
import pickle
import sys
import traceback
from typing import NamedTuple

import cloudpickle

from horovod.common import membership
from horovod.runner.transport import sockets

SERVICE_VARIABLE = "HOROVOD_RUN_ADDRESS"


class Caller(NamedTuple):
    python: str
    path: list[str]  # Its `sys.path`.


class Outcome(NamedTuple):
    first_rank: int  # In an elastic job, the worker's number.
    rank: int
    traceback: str | None  # None if the function returned.


def _report(launcher: int, rank: int, failure: str | None, pickled: bytes) -> None:
    now = int(os.environ["HOROVOD_RANK"]) if membership.is_elastic() else rank
    sockets.send_message(launcher, Outcome(rank, now, failure))
    sockets.send_bytes(launcher, pickled)
    sockets.read_bytes(launcher)


def main() -> None:
    rank = int(os.environ.get(membership.WORKER_VARIABLE) or os.environ["HOROVOD_RANK"])
    with sockets.dial(SERVICE_VARIABLE) as connection:
        launcher = connection.fileno()
        # A name must lead to the module that it does for the caller. But another Python's own
        # libraries come before the caller's, which may not suit it.
        caller: Caller = sockets.read_message(launcher, Caller)
        is_same = caller.python == sys.executable
        sys.path = list(dict.fromkeys(caller.path * is_same + sys.path + caller.path))
        call = sockets.read_bytes(launcher)
        try:
            func, args, kwargs = pickle.loads(call)
            del call
            result = cloudpickle.dumps(func(*args, **kwargs))
        except Exception as error:
            pickled = b""
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
            _report(launcher, rank, traceback.format_exc(), pickled)
            raise
        _report(launcher, rank, None, result)
