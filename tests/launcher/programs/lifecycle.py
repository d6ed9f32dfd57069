"""What the ranks of test_lifecycle.py run: `python lifecycle.py FUNCTION ARGUMENTS`."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from awaiting import journal, until

from horovod.common.basics import init, rank, shutdown
from horovod.common.collectives import allgather_object, barrier, broadcast_object, join

RANK = int(os.environ["HOROVOD_RANK"])


def many_inits():
    def held():
        counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]
        return counts, "memfd" in Path("/proc/self/maps").read_text()

    before = held()
    for _ in range(30):
        init(comm=[2, 0] if RANK != 1 else [1])
        pair = allgather_object(RANK)
        shutdown()
        init()
        everyone = allgather_object(RANK)
        shutdown()
    for _ in range(3000):  # A thread that has been joined may still be listed for a moment.
        if held() != before:
            time.sleep(0.01)
    print(pair, everyone, held() == before)


def rank_1_has_other_process_sets():
    if RANK == 1:
        init(process_sets=[[0]])
    init()


def rank_1_has_another_setting():
    if RANK == 1:
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
    init()


def have_children():
    init()
    if os.fork() == 0:
        try:
            barrier()
        except RuntimeError as error:
            print(rank(), error)
        sys.exit()
    os.wait()
    command = [sys.executable, "-c", "from horovod.common.basics import *; init()"]
    child = subprocess.run(command, capture_output=True, check=False)
    print(child.stderr.decode().splitlines()[-1])
    barrier()
    if RANK == 1:
        time.sleep(300) if os.fork() == 0 else os._exit(0)
    barrier()


def exit_with_a_blocked_thread():
    init()
    threading.Thread(target=allgather_object, args=(0, str(RANK)), daemon=True).start()
    until(lambda: journal().waits)
    barrier()


def interrupt_join():
    def interrupt():
        until(lambda: journal().waits)
        os.kill(os.getpid(), signal.SIGALRM)

    init()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        join() if RANK == 0 else signal.pause()
    finally:
        barrier()


def confined():
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: no peer may look into this process.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    init()
    for _ in range(500):
        barrier()
    mebibytes = broadcast_object(b"x" * (80 << 20)).count(b"x") >> 20
    print(os.geteuid(), mebibytes, os.listdir("/dev/shm"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
