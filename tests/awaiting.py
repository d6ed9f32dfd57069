"""Events for a rank's script to wait for, in place of sleeping. The test's timeout ends a wait."""

import os
import time
from pathlib import Path

from horovod.runner.diagnostics.flight_recorder import RecorderSnapshot


def until(condition):
    while not condition():
        time.sleep(0.005)


def until_gone(pid):
    until(lambda: not os.path.exists(f"/proc/{pid}"))


def journal(path=None):
    """This rank's, or the one at another's HOROVOD_JOURNAL."""
    copy = Path(path or os.environ["HOROVOD_JOURNAL"]).read_bytes()
    return RecorderSnapshot.read(copy, time.monotonic_ns())


def until_shut_down(path):
    """For the rank with that journal, which may also have exited."""
    until(lambda: journal(path).state != "running")
