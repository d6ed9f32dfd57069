"""The workers of test_discovery.py."""

import os
import sys

import events
from elastic.worker import WORKER, count, die, sizes_end_with
from faults.rank import await_file, say
from horovod.common import basics


def pause_until_there_is(path):
    count(lambda state: state.step == 9, lambda state: state.step == 1 and await_file(path))


def start_up_beside_the_others():
    basics.init()
    steps = events.path_of("steps")
    if WORKER == 3:
        say("expects", basics.rank(), basics.size(), basics.local_rank())
        before = steps.stat().st_size
        events.await_that(lambda: steps.stat().st_size >= before + 50)

    def before_step(state):
        if WORKER == 1:
            die()
        with steps.open("a") as file:
            file.write(".")

    count(sizes_end_with(2, 3), before_step)


def fail_on_one_host(status, end):
    if WORKER > 0 and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
        say("bad")
        sys.exit(9 if WORKER == 1 else status)
    count(lambda state: os.path.exists(end))
