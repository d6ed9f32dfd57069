"""What the ranks of test_job.py and test_output.py run: `python job.py FUNCTION ARGUMENTS`."""

import os
import signal
import subprocess
import sys
import threading
import time

from awaiting import journal, until, until_gone

import events
from horovod.common.basics import init, shutdown
from horovod.common.collectives import allgather_object, barrier

RANK = int(os.environ["HOROVOD_RANK"])


def rank_1_fails(how):
    init()
    pids = events.meet("started", RANK, range(3))
    if RANK == 1:
        if how == "exits":
            sys.exit(7)
        if how == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        # It has left the job before it exits, and the others exit first.
        shutdown()
        until_gone(pids[0])
        until_gone(pids[2])
        sys.exit(3)
    barrier()


def only_rank_0_goes_on():
    init()
    if RANK == 0:
        barrier()


def start_a_stray():
    """A grandchild that ignores SIGTERM, in a session and an environment of its own."""
    command = ["/bin/sh", "-c", "trap '' TERM; exec sleep 300"]
    stray = subprocess.Popen(command, start_new_session=True, env={})
    print(os.getpid(), stray.pid)


def stubborn_family(status):
    start_a_stray()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    init()
    if RANK == 0:
        sys.exit(int(status))
    time.sleep(int(status) * 60)


def sleeping_family():
    start_a_stray()
    time.sleep(300)


def save_while_blocked(folder):
    def save(*_):
        print("saved")
        os.mkdir(f"{folder}/{RANK}")
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    init()
    threading.Thread(target=lambda: (until(lambda: journal().waits), print("waiting"))).start()
    try:
        allgather_object(0, name=str(RANK))
    finally:  # So that neither is released by the other's leaving.
        until(lambda: len(os.listdir(folder)) == 2)


def save_slowly():
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2.5), print("saved"), sys.exit()))
    print("ready")
    time.sleep(300)


def print_long_lines_forever():
    while True:
        print("x" * 999)


def print_the_pid_forever():
    while True:
        print(os.getpid())


def write_long_lines_in_pieces():
    for _ in range(20):
        for stream in (1, 2):
            for _ in range(10):
                os.write(stream, str(RANK).encode() * 10000)
            os.write(stream, b"\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
