"""Makes sure that a rank whose script has ended neither holds up the others nor hangs."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from horovod.common import _core, flight_recorder
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.job import Job

_LEAST_SECONDS_TO_EXIT = 5.0
_BEFORE_OTHER_FINALIZERS = 1000

_RAISED = "it raised "

Leave = Callable[[BaseException | None], None]


def describe(error: BaseException) -> str:
    reason = f"{_RAISED}{type(error).__name__}"
    with contextlib.suppress(Exception):  # Its __str__ may be broken.
        reason += f": {text}" if (text := str(error).strip()) else ""
    return reason


class Raised(NamedTuple):
    """An exception's class and text, read back from the line that `describe` has written."""

    class_name: str
    text: str

    @classmethod
    def parse(cls, reason: str) -> "Raised | None":
        """None if the reason is not an exception."""
        class_name, _, text = reason.removeprefix(_RAISED).partition(": ")
        return cls(class_name, text) if reason.startswith(_RAISED) else None

    @property
    def is_mismatch(self) -> bool:
        return self.class_name == HorovodMismatchError.__name__


def _uncaught() -> BaseException | None:
    """The exception that ended the script. None at an interactive prompt, which outlives one."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _record_exception(error: Exception) -> None:
    path = os.environ.get(flight_recorder.PATH_VARIABLE, "")
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith(f"/memfd:{flight_recorder.FILE_NAME}"):
            with open(path, "r+b", buffering=0) as recorder:
                line = describe(error).partition("\n")[0].encode(errors="backslashreplace")
                os.pwrite(recorder.fileno(), line + b"\n", flight_recorder.EXCEPTION_OFFSET)


def _limit_the_exit() -> None:
    """Sets an alarm that kills a hung exit. A Python thread would be gone before MPI_Finalize."""
    with contextlib.suppress(ValueError, OverflowError):
        seconds = _core.parse_setting("HOROVOD_GLOO_TIMEOUT_SECONDS")
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, max(seconds, _LEAST_SECONDS_TO_EXIT))


def _leave_before_children_are_joined(leave: Leave) -> None:
    util, process = (sys.modules.get(f"multiprocessing.{name}") for name in ("util", "process"))
    if util is None or process is None or not Job.active:
        return

    def leave_if_any() -> None:
        if not all(child.daemon for child in process.active_children()):
            leave(None)

    util.Finalize(None, leave_if_any, exitpriority=_BEFORE_OTHER_FINALIZERS)


def watch(leave: Leave) -> None:
    """Call it on import, so that the script's own exit handlers run first and can communicate."""
    # The rank must leave before Python frees the tensors of pending operations.
    atexit.register(lambda: leave(_uncaught()))
    # This is Python's first step in exiting. It waits for threads and executors, perhaps for ever.
    await_threads = threading._shutdown  # type: ignore[attr-defined]

    def on_script_end() -> None:
        try:
            if isinstance(error := _uncaught(), Exception) and Job.process == os.getpid():
                _record_exception(error)
                if Job.has_had_peers or (Job.place and Job.place.size > 1):
                    _limit_the_exit()
                leave(error)
            _leave_before_children_are_joined(leave)
        finally:
            await_threads()

    threading._shutdown = on_script_end  # type: ignore[attr-defined]
