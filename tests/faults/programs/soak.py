"""The ranks of the soak."""

import itertools
import os
import random
import sys
import time

import events
from faults.rank import checked_ring, checked_sum, join, reported_init, say
from horovod.common import basics, collectives, elastic, membership
from horovod.common.exceptions import HorovodInternalError

# Each is called with the step and a number of bytes, and checks its own result.
OPERATIONS = [checked_sum, checked_sum, checked_ring]


def live_through_every_moment(seed):
    """From before init(), over transfers of all sizes, to shutdown() and a new init()."""
    say("started", os.getpid())
    sizes = random.Random(seed)
    for turn in itertools.count():
        reported_init(basics.init if turn else join)
        for step in range(400):
            checked_sum(step, 1 << sizes.randrange(22))
        basics.shutdown()


def exit_between_transfers(is_abrupt):
    """Stands in for Open MPI's abort, which ends the process with this status and no clean-up."""
    basics.init()
    checked_sum(0)
    if basics.rank() == 1:
        (os._exit if is_abrupt else sys.exit)(14)
    checked_sum(1)


def _take_steps(state, seed):
    """Every rank makes the same choices, also after a reset. The pauses spare the cores."""
    for _ in range(5):
        choices = random.Random(f"{seed} {state.step}")
        choices.choice(OPERATIONS)(state.step, 1 << choices.randrange(22))
        state.steps.append(state.step)
        time.sleep(0.01)
        state.step += 1


def work_until_told_to_stop(seed):
    basics.init()
    state = elastic.ObjectState(collectives.broadcast_object, basics.rank, step=0, steps=[])
    stops = ["stop"]
    state.register_reset_callbacks([lambda: stops.append("stop after a reset")])

    def work(state):
        try:
            checked_sum(0)
            say("ready", os.getpid())
            is_over = False
            while not is_over:
                is_told = any(events.path_of(name).exists() for name in stops)
                is_over = collectives.broadcast_object(is_told)
                _take_steps(state, seed)
                state.commit()
        except HorovodInternalError as error:
            say("raised", time.monotonic(), error)
            raise

    (elastic.run(work) if membership.is_elastic() else work)(state)
    if state.steps != list(range(state.step)):
        say("WRONG: a step was lost or repeated")
    say("finished", state.step)
