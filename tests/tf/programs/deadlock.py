"""A rank whose graph waits for an operation that the other rank never submits."""

import os
import signal

import tensorflow as tf

import horovod.tensorflow as hvd
from faults.rank import RANK, say


def wait_in_a_graph(has_xla):
    signal.signal(signal.SIGTERM, lambda *_: (say("saved"), os._exit(0)))
    hvd.init()
    tf.function(lambda: hvd.allreduce(1.0, name="ab"[RANK]), jit_compile=has_xla and RANK == 1)()
