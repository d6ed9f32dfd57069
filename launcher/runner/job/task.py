"""What each rank of `horovod.run` runs. It gets the call from the launcher, and sends the outcome.

An outcome is {"first_rank", "rank", "traceback"} and then the pickled result or exception. The two
ranks differ only in an elastic job. The launcher answers with an empty message, so it knows the
outcome before it sees the rank exit.
"""

import contextlib
import os
import pickle
import sys
import traceback

import cloudpickle

from horovod.common import membership
from horovod.runner.transport import sockets

SERVICE_VARIABLE = "HOROVOD_RUN_ADDRESS"


def _report(launcher: int, rank: int, failure: str | None, pickled: bytes) -> None:
    now = int(os.environ["HOROVOD_RANK"]) if membership.is_elastic() else rank
    sockets.send_json(launcher, {"first_rank": rank, "rank": now, "traceback": failure})
    sockets.send_bytes(launcher, pickled)
    sockets.read_bytes(launcher)


def main() -> None:
    rank = int(os.environ.get(membership.WORKER_VARIABLE) or os.environ["HOROVOD_RANK"])
    with sockets.dial(SERVICE_VARIABLE) as connection:
        launcher = connection.fileno()
        # A name must lead to the module that it does for the caller. But another Python's own
        # libraries come before the caller's, which may not suit it.
        caller = sockets.read_json(launcher)
        is_same = caller["python"] == sys.executable
        sys.path = list(dict.fromkeys(caller["path"] * is_same + sys.path + caller["path"]))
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
