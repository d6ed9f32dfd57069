"""A job that counts steps elastically, with no framework, so that a worker starts in a moment."""

import json

from faults.rank import *  # noqa: F403
from faults.rank import basics, checked_sum, collectives, os, say, signal, time
from horovod.common import elastic

WORKER = int(os.environ.get("HOROVOD_WORKER", "0"))


def make_state(**values):
    return elastic.ObjectState(
        collectives.broadcast_object, basics.rank, step=0, sizes=[], **values
    )


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def dies_at(step, worker):
    """For `before_step`."""
    return lambda state: (worker, step) == (WORKER, state.step) and die()


def kill_spark_task():
    """Kills only the Python process of this rank's task, which is above the reaper and agent."""
    import psutil

    psutil.Process().parents()[2].kill()
    time.sleep(300)


def keep_newcomers_away(first):
    """Workers from this number on never join, however long the others take to finish."""
    if first <= WORKER:
        time.sleep(300)


def count(until, before_step=lambda state: None, state=None, every=1):
    """Steps until rank 0's `until(state)`. The state lists the size at each step."""
    basics.init()
    say("ready", os.getpid())
    state = state or make_state()
    state.register_reset_callbacks([lambda: say("reset", basics.size())])

    @elastic.run
    def loop(state):
        say("entered", json.dumps([state.step, basics.rank(), basics.size(), basics.local_rank()]))
        while not collectives.broadcast_object(until(state)):
            before_step(state)
            checked_sum(state.step, 1 << 12)
            state.step += 1
            state.sizes.append(basics.size())
            time.sleep(0.005)
            if state.step % every == 0:
                state.commit()

    loop(state)
    say("finished", json.dumps([basics.rank(), state.sizes]))
    return state


def sizes_end_with(*sizes):
    """For `until`: it has had these sizes in turn, the last for a few steps."""

    def until(state):
        seen = [size for i, size in enumerate(state.sizes) if state.sizes[i - 1 : i] != [size]]
        return seen[-len(sizes) :] == list(sizes) and state.sizes[-3:] == [sizes[-1]] * 3

    return until
