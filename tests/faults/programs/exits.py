"""The ranks of test_exits.py."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import events
from faults.rank import RANK, await_file, checked_sum, join, meet, say, train
from horovod.common import basics
from horovod.common.exceptions import HorovodInternalError


def raise_beside_blocked_executors():
    join()
    executor = ThreadPoolExecutor()
    executor.submit(time.sleep, 300)
    meet("blocked")
    _ = 1 / (RANK - 1)
    train()


def raise_while_others_wait_in_mpi4py():
    from mpi4py import MPI

    join()
    _ = 1 / (RANK - 1)
    MPI.COMM_WORLD.Barrier()


def exit_beside_a_child():
    join()
    if RANK == 1:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,)).start()
        sys.exit(3)
    train()


def handle_an_error_and_end(earlier, ending):
    join()
    meet("joined")
    try:
        if earlier == "mismatch":
            checked_sum(0, 4 + (RANK == 2))
        else:
            next(iter([]))
    except (StopIteration, HorovodInternalError):
        basics.shutdown()
    if RANK == 0:
        match ending:
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "exits":
                sys.exit(5)
            case "raises":
                int("x")


def catch_a_death():
    join()
    meet("joined")  # Or a survivor might learn of it in `join`, where nothing catches the error.
    if RANK == 1:
        os._exit(0)
    with contextlib.suppress(HorovodInternalError):
        train()


def save_beside_a_child(number):
    child = subprocess.Popen(["sleep", "300"])

    def save(*_):
        time.sleep(0.5)
        say("saved", child.poll())
        os._exit(0)

    signal.signal(number, save)
    join()
    time.sleep(300)


def start_once_there_is(path):
    meet("started")
    if RANK == 1:
        say("waiting", os.getpid())
        await_file(path)
    else:
        events.once(events.is_blocked_in("init"), lambda: say("waiting", os.getpid()))
    join()
