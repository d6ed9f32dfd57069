"""The ranks of test_across_hosts.py."""

import os
import signal
import sys
import time

from awaiting import until, until_shut_down

from horovod.common import basics
from horovod.common.collectives import allgather_object, barrier, broadcast_object
from horovod.common.process_sets import ProcessSet


def show_places():
    basics.init()
    place = basics.local_rank(), basics.local_size(), basics.cross_rank(), basics.cross_size()
    line = f"{allgather_object(place)} {basics.is_homogeneous()} {basics.mpi_enabled()}\n"
    os.write(1, line.encode())


def _init_with_a_pair():
    """Returns the process set of ranks 1 and 2, and rank 0's journal."""
    basics.init(process_sets=[pair := ProcessSet([1, 2])])
    return pair, broadcast_object(os.environ["HOROVOD_JOURNAL"], 0)


def broadcast_and_exit():
    pair, first = _init_with_a_pair()
    print(len(broadcast_object(bytes(3 << 20), 0)))
    if pair.included():
        until_shut_down(first)
        print(allgather_object(basics.rank(), process_set=pair))


def gather_for_ever(ignores_sigterm=False):
    if ignores_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    basics.init()
    if os.fork() == 0:  # As a data loader's worker, which holds what its parent had open.
        time.sleep(1000)
    try:
        barrier()
        print(os.getpid())
        while True:
            allgather_object(bytes(1 << 22))
    except RuntimeError as error:
        print(error)
        raise


def meet_and_sleep():
    basics.init()
    barrier()
    print()
    time.sleep(300)


def go_on_without_rank_0(status):
    pair, first = _init_with_a_pair()
    if basics.rank() == 0:
        sys.exit(status)
    if status == 0:
        until_shut_down(first)
    for _ in range(3 if status == 0 else 1 << 30):
        barrier(pair)


def broadcast_many_small_tensors():
    import torch

    import horovod.torch as hvd

    hvd.init()
    for step in range(60):
        tensors = [torch.zeros(2000) for _ in range(10 + step)]
        for handle in [hvd.broadcast_async_(tensor, 0) for tensor in tensors]:
            hvd.synchronize(handle)
        hvd.barrier()


def init_many_times():
    def held():
        return [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]

    before = held()
    for step in range(20):
        basics.init()
        assert allgather_object(step) == [step] * 3
        basics.shutdown()
    until(lambda: held() == before)  # A thread that has been joined may be listed for a moment.
