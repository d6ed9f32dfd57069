"""The ranks of the soak."""

import itertools
import os
import random

from faults.rank import checked_sum, join, reported_init, say
from horovod.common import basics


def live_through_every_moment(seed):
    """From before init(), over transfers of all sizes, to shutdown() and a new init()."""
    say("started", os.getpid())
    sizes = random.Random(seed)
    for turn in itertools.count():
        reported_init(basics.init if turn else join)
        for step in range(400):
            checked_sum(step, 1 << sizes.randrange(22))
        basics.shutdown()
