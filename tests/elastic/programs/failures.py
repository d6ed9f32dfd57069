"""The workers of test_failures.py."""

import os
import resource
import signal
import time

import events
import horovod
from elastic.worker import (
    WORKER,
    count,
    die,
    dies_at,
    keep_newcomers_away,
    make_state,
    sizes_end_with,
)
from faults.rank import checked_sum, meet, say
from horovod.common import basics, collectives, elastic, membership
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, add_process_set
from horovod.runner.rendezvous.store import encode_frame, read_frame
from horovod.runner.transport import sockets

_TROUBLES = {
    "raises": lambda: 1 / 0,
    "raises on rank 1": lambda: basics.rank() == 1 and 1 / 0,
    "crashes": lambda: die(signal.SIGSEGV),
    "freezes": lambda: die(signal.SIGSTOP),
    "stalls": lambda: time.sleep(300),
    "mismatch": lambda: checked_sum(0, 4 + basics.rank()),
    "bad argument": lambda: collectives.broadcast_object(None, root_rank=99),
    "deadlock": lambda: checked_sum(0, 4, str(WORKER)),
}


def lose_worker_1(how):
    def before_step(state):
        if (WORKER, state.step) == (1, 4):
            _TROUBLES[how]()

    keep_newcomers_away(3)
    count(sizes_end_with(3, 2), before_step)


def commit_ahead_of_the_others():
    def before_step(state):
        if state.step == 3 and basics.size() == 3:
            processes = meet("step 3")
            if WORKER == 2:
                state.step, state.sizes = 40, ["newest"]
                state.commit()
            if WORKER == 0:
                events.await_that(events.waits_for("elastic.commit", processes[2]))
                die()
            events.await_exit(processes[0])

    keep_newcomers_away(3)
    count(lambda state: state.step == 42, before_step)


def _state_that_kills_worker_0(fatal_sync):
    class Failing(elastic.ObjectState):
        syncs = 0

        def sync(self):
            self.syncs += 1
            self.sizes = collectives.broadcast_object(self.sizes)  # Half of it.
            if (WORKER, self.syncs) == (0, fatal_sync):
                die()
            super().sync()

    basics.init()
    return Failing(collectives.broadcast_object, basics.rank, step=0, sizes=[])


def _kill_worker_0_as_it_joins(number):
    start = membership._start_core

    def start_or_die(*arguments):
        if (WORKER, membership._link().number) == (0, number):
            die()
        start(*arguments)

    membership._start_core = start_or_die


def lose_worker_0(moment):
    def until(state):
        return state.step == 8

    keep_newcomers_away(4)
    match moment:
        case "before init":
            if WORKER == 0:
                die()
            count(until)
        case "before the function":
            basics.init()
            if WORKER == 0:
                die()
            count(until)
        case "in the first sync":
            count(until, state=_state_that_kills_worker_0(1))
        case "before the first commit":
            count(until, dies_at(2, 0), every=4)
        case "in a later sync":
            count(until, dies_at(2, 1), state=_state_that_kills_worker_0(2))
        case "during recovery":
            _kill_worker_0_as_it_joins(2)
            count(until, dies_at(2, 1))


def die_as_the_others_finish():
    basics.init()

    @elastic.run
    def work(state):
        say("called")
        checked_sum(0)
        meet("summed")
        if WORKER == 1:
            die()
        return WORKER

    say("got", collectives.allgather_object(work(make_state())))


def _save_on_rank_0(save):
    basics.init()

    @elastic.run
    def work(state):
        checked_sum(0)
        if basics.rank() == 0:
            save()
            say("saved")

    work(make_state())


def die_while_saving():
    _save_on_rank_0(lambda: WORKER == 0 and die())


def save_to_an_absent_folder():
    _save_on_rank_0(lambda: os.mkdir("/absent/checkpoint"))


def fail_with_no_elastic_function():
    basics.init()
    checked_sum(0)
    processes = meet("summed")
    assert WORKER != 1
    events.await_exit(processes[1])


def gather_at_each_reset():
    def gather():
        say("all", sorted(collectives.allgather_object(WORKER)))

    basics.init()
    state = make_state()
    state.register_reset_callbacks([gather])
    count(sizes_end_with(3, 2, 3), dies_at(2, 2), state=state)


def leave_only_a_fresh_worker():
    def before_step(state):
        if WORKER == 1 or (WORKER == 0 and events.path_of("fresh").exists()):
            die()

    events.mark(f"worker {WORKER}")
    if WORKER == 2:
        basics.init()
        events.mark("fresh")
        events.await_exit(events.await_mark("worker 0"))
    count(lambda state: False, before_step)


def meet_a_bug_at_step_2(bug):
    count(lambda state: False, lambda state: state.step == 2 and _TROUBLES[bug]())


def repeat_a_commit_before(bug):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    basics.init()

    @elastic.run
    def train(state):
        for step in range(state.step, 100):
            state.step = step
            if step == 11 and basics.rank() == 1:
                _TROUBLES[bug]()
            checked_sum(0)
            if step % 10 == 0:
                state.commit()

    train(make_state())


def start_slowly():
    keep_newcomers_away(3)
    time.sleep(300 if WORKER == 0 else 1)
    count(lambda state: state.step == 2)


def use_process_sets():
    wide, pair = ProcessSet([0, 2]), ProcessSet([0, 1])
    basics.init(process_sets=[wide])
    add_process_set(pair)

    def before_step(state):
        dies_at(2, 1)(state)
        for name, one in ("wide", wide), ("pair", pair):
            try:
                if one.included():
                    say(name, basics.size(), len(collectives.allgather_object(0, None, one)))
            except ValueError as error:
                say(name, error)

    count(sizes_end_with(3, 2, 3), before_step)
    say("id", add_process_set([2]).process_set_id)


def sum_on_a_gpu():
    from gpu.bare import Sum

    def before_step(state):
        started = Sum("on a GPU")
        dies_at(3, 0)(state)
        try:
            say("sum", started.wait())
        except RuntimeError as error:  # The C API's, through ctypes.
            raise HorovodInternalError(str(error)) from None

    os.environ["PRETENCE_GPU"] = str(WORKER)
    count(sizes_end_with(3, 2, 3), before_step)


def speak_for_the_first_membership():
    def before_step(state):
        dies_at(1, 0)(state)
        if state.step == 2 and WORKER == 1:
            hello = "hello", os.environ["HOROVOD_SECRET_KEY"], horovod.__version__, "1", "1"
            blame = "blame", "stuck", "0", "it is frozen"
            frames = [encode_frame([*map(str.encode, one)]) for one in (hello, blame)]
            with sockets.connect(os.environ["HOROVOD_RENDEZVOUS"]) as store:
                store.sendall(b"".join(frames))
                say("answer", read_frame(store))

    keep_newcomers_away(3)
    count(lambda state: state.step == 30, before_step)
