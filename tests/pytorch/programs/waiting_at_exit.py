"""A rank with a daemon thread whose wait ends while Python exits."""

import atexit
import os
import sys
import threading
import time

import events
from horovod.common import _core, basics, collectives


class Last:
    def __del__(self, shutdown=_core.shutdown, write=os.write, sleep=time.sleep):
        shutdown(b"")
        sleep(0.3)  # The thread asks for the GIL meanwhile, and Python would end it.
        write(1, b"survived\n")


def wait_alone():
    collectives.allgather_object(0, name=str(basics.rank()))


basics.init()
threading.Thread(target=wait_alone, daemon=True).start()
events.await_that(events.waits_for("has lacked", os.getpid()))
collectives.barrier()
atexit._clear()
sys.last = Last()
