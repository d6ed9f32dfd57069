"""The ranks of test_deaths.py."""

import os
import signal
import sys
import threading
import time

import events
from faults.rank import (
    RANK,
    checked_sum,
    in_a_transfer,
    join,
    meet,
    outlast_the_launcher,
    reported_init,
    train,
)
from horovod.common import basics
from horovod.common.exceptions import HorovodInternalError


def end(victim, ending):
    outlast_the_launcher()
    join()
    train(20)
    if victim == RANK:
        match ending:
            case "killed":
                in_a_transfer(signal.SIGKILL)
            case "raises":
                raise KeyError("label")
            case "exits":
                sys.exit()
            case "vanishes":
                os._exit(0)
    train()


def exit_before_init(victim, status):
    if victim == RANK:
        sys.exit(status)
    outlast_the_launcher()
    reported_init()


def never_reach_init():
    # The limit starts once all are running, however long the launch has taken.
    meet("started")
    os.environ["HOROVOD_START_TIMEOUT"] = "3"
    if RANK == 1:
        time.sleep(300)
    outlast_the_launcher()
    reported_init()


def raise_beside_a_thread():
    outlast_the_launcher()
    join()
    meet("joined")
    if RANK == 1:
        threading.Thread(target=time.sleep, args=(300,)).start()
        raise OSError("the disk is full\nand more")
    train()


def shut_down_in_finally():
    outlast_the_launcher()
    join()
    try:
        _ = 1 / (RANK - 1)
        train()
    finally:
        basics.shutdown()


def be_busy_at_the_time():
    outlast_the_launcher()
    join()
    meet("joined")
    if RANK == 0:
        os._exit(4)
    events.await_that(events.has_job_failed)
    train()


def be_killed_after_step_30():
    join()
    processes = meet("joined")
    for step in range(40):
        checked_sum(step, 4, f"step {step}")
        if RANK == 1 and step == 30:
            events.await_that(events.waits_for("step 31", processes[0], processes[2]))
            os.kill(os.getpid(), signal.SIGKILL)


def disagree_and_exit_last():
    outlast_the_launcher()
    join()
    train(300, 8)
    try:
        checked_sum(0, 9 if RANK == 1 else 8)
    finally:
        processes = meet("raised")
        if RANK == 1:
            events.await_exit(processes[0], processes[2])


def catch_a_mismatch():
    join()
    try:
        checked_sum(0, 8 + RANK)
    except HorovodInternalError:
        assert RANK != 2, "a bug"
    train()


def be_signalled_with_mpi4py(signal_name):
    from mpi4py import MPI  # noqa: F401

    basics.init()
    train(9)
    if RANK == 1:
        in_a_transfer(signal.Signals[signal_name])
    train()
