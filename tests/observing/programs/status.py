"""The ranks of test_status.py."""

import signal
import sys
import time

from faults.rank import RANK, checked_sum, in_a_transfer, join, start_sum
from horovod.common import basics, collectives


def wait_for_rank_1():
    join()
    checked_sum(0, 4, "loss")
    if RANK == 1:
        time.sleep(300)
    checked_sum(0, 4, "poids é")


def be_in_every_state():
    if RANK == 0:
        time.sleep(300)
    basics.init([1, 2] if RANK < 3 else [RANK])
    if RANK == 3:
        sys.exit()
    if RANK == 4:
        basics.shutdown()
        time.sleep(300)
    data = bytearray(1 << 28)
    collectives.barrier()
    if RANK == 2:
        in_a_transfer(signal.SIGSTOP)
    start_sum(data, "gradient").wait()
