"""Waits for what a rank is doing, so that no test has to guess how long that takes.

Ranks import it too, so it imports nothing heavy. None of it uses the job's collectives, which the
test may be about to break.
"""

import contextlib
import glob
import json
import os
import sys
import threading
import time
from pathlib import Path

from horovod.common import _core

# Only for an event that never comes.
_SECONDS_TO_GIVE_UP = 140


def await_that(condition):
    """Returns its first true value."""
    deadline = time.monotonic() + _SECONDS_TO_GIVE_UP
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return value


def once(condition, action):
    """Takes the action in a new thread, which it returns, when the condition holds."""
    thread = threading.Thread(target=lambda: (await_that(condition), action()), daemon=True)
    thread.start()
    return thread


# ---- What ranks tell one another, through files in the folder that the test has given them ----


def path_of(name):
    return Path(os.environ["TEST_EVENTS"], name)


def mark(name):
    """Says that something has happened in this process."""
    draft = path_of(f"draft of {os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.rename(path_of(name))


def await_mark(name):
    """Returns the id of the process that has made it."""
    await_that(path_of(name).exists)
    return int(path_of(name).read_text())


def meet(name, own, everyone):
    """A barrier. Returns the id of each one's process, by its number."""
    mark(f"{name} {own}")
    return {number: await_mark(f"{name} {number}") for number in everyone}


# ---- What the kernel knows ----


def state_of(task):
    """Of a process or a thread: "S" if it sleeps, "T" if it is stopped, "Z" if it has ended."""
    try:
        return Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def await_exit(*processes):
    await_that(lambda: all(state_of(process) in "ZX" for process in processes))


def is_blocked_in(function, states="S"):
    """A condition for `once`: the calling thread waits in native code that this function calls.

    For a wait that spins, as MPI's do, `states` is "RS".
    """
    thread, task, place = threading.get_ident(), threading.get_native_id(), None

    def condition():
        nonlocal place
        frame, earlier = sys._current_frames()[thread], place
        waits = frame.f_code.co_name == function and state_of(task) in states
        place = (frame.f_code, frame.f_lasti) if waits else None
        return waits and place == earlier  # Twice, since a thread that wants the GIL sleeps too.

    return condition


# ---- What the engine knows ----


def journal_of(process):
    """As `horovodrun --status` reads it. It is empty until the process has called init()."""
    for path in glob.glob(f"/proc/{process}/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith("/memfd:horovod-journal"):
                copy = Path(path).read_bytes()
                return json.loads(_core.read_journal(copy, time.monotonic_ns())) or {}
    return {}


def waits_for(text, *processes):
    """A condition: these ranks have pending operations, in whose description the text occurs."""
    return lambda: all(text in journal_of(process).get("waits", "") for process in processes)


def is_transferring():
    return bool(journal_of(os.getpid()).get("transfer"))


def has_job_failed():
    try:
        _core.check_job()
    except RuntimeError:
        return True
    return False
