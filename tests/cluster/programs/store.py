"""Ranks that speak to the store as the core does, so that a test chooses each step."""

import os
import signal
import sys
import time

from awaiting import until, until_gone

import horovod
from cluster.programs.ssh import start_a_child
from horovod.runner.rendezvous.store import encode_frame, read_frame
from horovod.runner.transport.sockets import connect

RANK = int(os.environ["HOROVOD_RANK"])


def _tell(store, *fields):
    store.sendall(encode_frame([os.fsencode(field) for field in fields]))


def _hello(key=None, variable="HOROVOD_RENDEZVOUS"):
    store = connect(os.environ[variable])
    _tell(store, "hello", key or os.environ["HOROVOD_SECRET_KEY"], horovod.__version__, str(RANK))
    return store, read_frame(store)


def _gather(store, card=""):
    _tell(store, "gather", " ".join(map(str, range(int(os.environ["HOROVOD_SIZE"])))), "100", card)
    return read_frame(store, 1 << 30)


def come_and_go_and_gather():
    assert _hello("wrong")[1][0] == b"refused"
    for _ in range(50):  # A rank that has left may come again at once.
        store, answer = _hello()
        assert answer == [b"ok"], answer
        store.close()
    store, _ = _hello()
    assert b"already rank" in _hello()[1][1]
    cards = [b"%d" % rank * 1000000 for rank in range(5)]
    print(_gather(store, str(RANK) * 1000000) == [b"ok", *cards])


def blame_the_next_after_much_output():
    store, _ = _hello()
    _, *pids = _gather(store, str(os.getpid()))
    if RANK == 2:
        until_gone(int(pids[1]))
        sys.exit(7)
    print("x" * 3000000)
    _tell(store, "blame", "gone", str(RANK + 1), "it has died")
    os._exit(1)


def blame_rank_1_under_mpirun():
    if RANK == 1:
        until(lambda: os.path.islink("pid"))
        until_gone(os.readlink("pid"))
        sys.exit(7)
    os.symlink(str(os.getpid()), "pid")
    store, _ = _hello(variable="HOROVOD_BLAME_ADDRESS")
    _tell(store, "blame", "gone", "1", "it has died")
    sys.exit(1)


def resist_the_end():
    start_a_child(ignores_sigterm=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _gather(_hello()[0])
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(300)
